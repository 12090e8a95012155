"""Speculative decoding. `speculator.py` is its one seam with the engine."""
