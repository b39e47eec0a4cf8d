"""The socket API, status and metrics."""
