"""A worker's engine: its loop, scheduler and KV transfers, and the model runner."""
