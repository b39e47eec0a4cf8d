"""Find the batch job that harms a service, and throttle it."""
