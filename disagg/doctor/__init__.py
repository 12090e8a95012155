"""`disagg doctor`: what this machine offers a server, and how fast state moves on it."""
