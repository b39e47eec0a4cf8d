"""Decide which CPUs the rest of the host loses to dedicated work. No I/O."""
