"""One model replica: its engine, KV cache, models and kernels."""
