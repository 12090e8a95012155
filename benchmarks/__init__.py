"""Measurements. Each module prints a table, and compares things side by side in one run."""
