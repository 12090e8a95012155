"""The config file's keys, and how they merge with the flags and the environment."""
