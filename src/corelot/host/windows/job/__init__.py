"""Start processes in Job Objects, and enforce there."""
