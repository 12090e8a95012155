"""The loop that decides what a worker does, and the runner that does it."""
