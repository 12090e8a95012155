"""The HTTP server, and one edge for each API that it speaks."""
