"""The Node Resource Interface, through which a container runtime consults its plugins."""
