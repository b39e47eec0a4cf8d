"""Enforce through cgroups, version 1 or 2."""
