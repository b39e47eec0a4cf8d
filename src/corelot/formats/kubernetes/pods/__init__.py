"""Pods and their controllers."""
