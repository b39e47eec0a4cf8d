"""cpufreq, cpuidle, the uncore clock and RAPL."""
