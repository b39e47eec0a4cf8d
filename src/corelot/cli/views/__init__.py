"""Draw results in a terminal."""
