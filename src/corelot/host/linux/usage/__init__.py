"""Measure the use of CPU and memory."""
