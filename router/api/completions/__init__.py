"""OpenAI's completions and chat completions, with vLLM's further fields and routes."""
