"""Enforce through sched_setaffinity, and keep the masks that cpusets would reset."""
