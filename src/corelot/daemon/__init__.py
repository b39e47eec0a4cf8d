"""What the agent, the node agent and the scheduler share."""
