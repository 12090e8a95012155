"""Moves a sequence's state from one worker's pools into another's. It knows no model."""
