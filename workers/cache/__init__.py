"""Bookkeeping for the KV cache and recurrent state. It deals in page numbers, not tensors."""
