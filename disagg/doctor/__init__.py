"""`disagg doctor`: what this machine offers a server, and how fast a KV transfer is on it."""
