"""What the response store holds for one response."""

from typing import Self

import msgspec

from router.api.responses.items import Item, read_items
from router.conversation import Json

ID_PREFIX = "resp_"


class StoredResponse(msgspec.Struct):
    """It has the whole conversation, so it can be continued once earlier ones are forgotten."""

    response: Json
    input: msgspec.Raw  # from `encode_items`

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return msgspec.json.decode(data, type=cls)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def output_by_id(self) -> dict[str, Item]:
        output = self.response["output"]
        return dict(zip((item["id"] for item in output), read_items(output), strict=True))

    def conversation(self) -> list[Item]:
        """The input, and then the response's own output."""
        return read_items(msgspec.json.decode(self.input) + self.response["output"])


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id holds its response's, so that the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix(ID_PREFIX)}_{index}"


def response_id_of(item: str) -> str:
    _, _, rest = item.partition("_")
    return ID_PREFIX + rest.partition("_")[0]


def encode_items(items: list[Item]) -> msgspec.Raw:
    dumped = [item.model_dump(exclude_defaults=True) for item in items]
    return msgspec.Raw(msgspec.json.encode(dumped))
