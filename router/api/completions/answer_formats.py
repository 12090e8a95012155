"""The fields that constrain an answer: OpenAI's `response_format`, vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from router.api.schema import bounded_json
from router.api.schema.answers import ANY_OBJECT, NamedSchema
from router.api.schema.body import Body
from router.conversation import Pattern
from router.request import AnswerFormat, Schema


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        needs_schema = self.type == "json_schema"
        has_schema = self.json_schema is not None
        if needs_schema != has_schema:
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self

    def to_schema(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.to_schema()
        return ANY_OBJECT if self.type == "json_object" else None


def _parsed_if_text(value: object) -> object:
    return bounded_json.parse(value.encode()) if isinstance(value, str) else value


class StructuredOutputs(Body):
    definition: Annotated[dict[str, Any] | None, BeforeValidator(_parsed_if_text)] = Field(
        default=None, alias="json"
    )
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None

    def to_formats(self) -> list[AnswerFormat]:
        """One for each field that is set."""
        formats: list[AnswerFormat] = []
        if self.definition is not None:
            formats.append(Schema(self.definition, strict=False, is_checked=True))
        if self.json_object:
            formats.append(Schema({"type": "object"}, strict=False, is_checked=True))
        if self.regex is not None:
            formats.append(Pattern("regex", [self.regex]))
        if self.grammar is not None:
            formats.append(Pattern("grammar", [self.grammar]))
        if self.choice:
            formats.append(Pattern("choice", self.choice))
        return formats
