"""What keeps a layout from serving a higher rate."""

from enum import StrEnum


class Bottleneck(StrEnum):
    KV_CACHE = "KV cache"
    KV_TRANSFER = "KV transfer"
    BATCH_SLOTS = "batch slots"
    # If no worker lacked any of those, the goal that more requests missed decides.
    PREFILL = "prefill"
    DECODE = "decode"
