"""Nodes and NodeResourceTopology objects."""
