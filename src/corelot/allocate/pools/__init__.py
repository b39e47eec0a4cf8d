"""Turn the sizes of pools into cpusets. No I/O."""
