"""The settings, and how the config file, the environment and the flags merge into them.

Start with `keys.py`, which declares every setting. `merge.load` turns them into a `Config`.
"""
