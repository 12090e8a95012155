"""OpenAI's API. Its shapes go no further than this folder."""
