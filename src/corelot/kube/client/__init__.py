"""A client for the API server."""
