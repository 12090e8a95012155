"""A worker's engine: its loop, and what it does for routers and for KV transfers."""
