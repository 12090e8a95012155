"""The kinds of sublayer. Each describes its own weights, sharding and state."""
