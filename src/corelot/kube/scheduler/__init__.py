"""The scheduler: a cache of the cluster, the scheduling queue over it, and the writes."""
