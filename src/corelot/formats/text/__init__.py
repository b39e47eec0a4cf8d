"""Bytes to plain values that know their line."""
