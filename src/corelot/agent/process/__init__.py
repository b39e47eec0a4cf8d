"""Start, watch and stop the workloads' processes."""
