"""The OpenAI-compatible endpoint: it turns requests into tokens, pairs workers, and writes text."""
