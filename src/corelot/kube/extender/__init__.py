"""The extender, through which kube-scheduler gets exact NUMA fit."""
