"""Decides what each step computes. `scheduler.py` names the parts."""
