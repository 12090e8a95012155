"""Ray, the placement of ranks, and the supervisor that replaces dead workers."""
