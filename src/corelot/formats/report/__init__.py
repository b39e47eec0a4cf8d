"""Results as JSON, HTML and XML."""
