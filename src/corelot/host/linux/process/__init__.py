"""Start and watch processes."""
