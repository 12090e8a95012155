"""The KV cache: its manager, pools and block keys, and the connectors that fill blocks."""
