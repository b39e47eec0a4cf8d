"""The agent on a Kubernetes node: pods for instances, and the container runtime to enforce."""
