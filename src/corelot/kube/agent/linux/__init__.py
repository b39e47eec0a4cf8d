"""The node agent on Linux, which enforces through NRI and cgroups."""
