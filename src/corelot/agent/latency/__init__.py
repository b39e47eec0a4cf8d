"""Measure the latency of a service's requests."""
