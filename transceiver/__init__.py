"""KV transfer: moves a sequence's KV cache and recurrent state to another worker, for any model."""
