"""What the response store holds for one response."""

from typing import Self

import msgspec

from router.api.responses.items import Item, read_items
from router.conversation import Json


class StoredResponse(msgspec.Struct):
    """It has the whole conversation, so it can be continued once earlier ones are forgotten."""

    response: Json
    input: msgspec.Raw  # from `encode_items`

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return msgspec.json.decode(data, type=cls)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def conversation(self) -> list[Item]:
        """The input, and then the response's own output."""
        return read_items(msgspec.json.decode(self.input) + self.response["output"])


def encode_items(items: list[Item]) -> msgspec.Raw:
    dumped = [item.model_dump(exclude_defaults=True) for item in items]
    return msgspec.Raw(msgspec.json.encode(dumped))
