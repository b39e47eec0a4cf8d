"""Linux's sysfs, live or archived."""
