"""The agent's state and its transitions. No I/O."""
