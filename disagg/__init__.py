"""A disaggregated prefill/decode LLM server."""

from disagg.embedded import Server, serve
from workers.settings import SetupError

__all__ = ["Server", "SetupError", "serve"]
