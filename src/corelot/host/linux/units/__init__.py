"""Enforce on the systemd units that workloads name."""
