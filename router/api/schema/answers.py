"""What a request asks of its answer: how hard to think, and what JSON to write."""

from typing import Annotated, Any

from pydantic import Field

from router.api.schema.body import Body, TolerantBody
from router.request import Schema

Effort = Annotated[str, Field(pattern="^[a-z]{0,16}$")]

ANY_OBJECT = Schema({"type": "object"}, strict=True)


class ReasoningOptions(TolerantBody):
    """OpenAI's `reasoning`. Its other fields ask for summaries, which we never write."""

    effort: Effort | None = None


class NamedSchema(Body):
    """A JSON schema, as OpenAI's APIs give it."""

    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = False

    def to_schema(self) -> Schema:
        return Schema(self.definition, self.strict)
