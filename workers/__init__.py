"""One model replica: its engine, cache, models and kernels."""
