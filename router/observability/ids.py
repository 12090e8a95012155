"""Keeps the id of a stored response out of listings, since whoever has it can open the response."""

import re

# Twelve digits tell requests apart. The twenty that are left out hold 74 random bits.
_RESPONSE_ID = re.compile(r"(resp_[0-9a-f]{12})[0-9a-f]+")


def listable(text: str) -> str:
    """The text, with each response's id cut to its start. Other answers' ids open nothing."""
    return _RESPONSE_ID.sub(r"\1", text)
