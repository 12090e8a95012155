"""See `completions/` and `responses/`."""
