"""What the agent runs in the background."""
