"""A disaggregated prefill/decode LLM server."""

from disagg.embedded import Server, SetupError, serve

__all__ = ["Server", "SetupError", "serve"]
