"""The `spread` strategy: replicas apart, and load even."""
