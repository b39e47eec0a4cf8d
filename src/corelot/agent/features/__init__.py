"""What the agent changes or watches on its host, outside its own cgroups."""
