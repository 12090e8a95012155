"""Reads what a message says, which every API gives as text or as a list of typed parts."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator

from router.api.schema import bounded_json
from router.conversation import ChatTurn, Json
from router.errors import ApiError

# For each type of part, the key that holds its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHT_KEYS = {"thinking": "thinking", "reasoning": "text"}
_LEFT_OUT = "[A part of the type {kind} was left out here, since this model reads only text.]"
_LONGEST_TYPE = 40
_ONLY_TEXT = (
    "only parts of type 'text' are supported. This server takes no images, audio or files, even "
    "for a multimodal model"
)


@dataclass
class Content:
    """The parts of one turn, with its thinking apart from its text."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    lacks_part: bool = False  # Whether a note stands in for a part, such as an image.

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    @property
    def reasoning(self) -> str | None:
        return "\n".join(self.thoughts) if any(self.thoughts) else None

    def extend(self, other: "Content") -> None:
        self.texts += other.texts
        self.thoughts += other.thoughts
        self.lacks_part |= other.lacks_part


def read_content(given: str | list[Any]) -> Content:
    """Raises ValueError for a malformed part."""
    if isinstance(given, str):
        return Content(texts=[given])
    content = Content()
    for part in given:
        kind = _type_of(part)
        if kind in _THOUGHT_KEYS:
            content.thoughts.append(read_text(part.get(_THOUGHT_KEYS[kind])))
        elif not kind or kind in _TEXT_KEYS:
            content.texts.append(_text_of_part(part))
        elif "redacted" not in kind:
            content.texts.append(_LEFT_OUT.format(kind=kind[:_LONGEST_TYPE]))
            content.lacks_part = True
    return content


def check_question(turns: Sequence[ChatTurn]) -> None:
    """Refuses an image or a file in the system's text, or in the question that is to be answered.

    Anywhere else a note stands in for it. A client sends its whole history each time, and has no
    say in what a tool returns, so an error there would end the conversation for good. Some clients
    pass on a tool's image in a message of the user's, after the result.
    """
    checked = [turn for turn in turns if turn.role == "system"]
    newest = list(itertools.takewhile(lambda turn: turn.role != "assistant", reversed(turns)))
    if not any(turn.role == "tool" for turn in newest):
        checked += [turn for turn in newest if turn.role == "user"][:1]
    for turn in checked:
        if turn.lacking_field:
            raise ApiError(f"{turn.lacking_field}: {_ONLY_TEXT}", turn.lacking_field)


def read_text(given: object) -> str:
    """The text within a part. Mistral's clients nest a further list of parts there."""
    if isinstance(given, list):
        return "\n".join(map(_text_of_part, given))
    return _checked_text(given or "")


def read_arguments(text: str) -> Json | str:
    """OpenAI's APIs give a call's arguments as JSON text, and chat templates want the object."""
    with contextlib.suppress(ValueError):  # A call that was cut short comes back too.
        parsed = bounded_json.parse(text.strip().encode() or b"{}")
        if parsed is None:
            return {}
        if isinstance(parsed, dict):
            return parsed
    return text


def _type_of(part: object) -> str:
    return str(part.get("type") or "") if isinstance(part, dict) else ""


def _text_of_part(part: Any) -> str:
    if key := _TEXT_KEYS.get(_type_of(part)):
        return read_text(part.get(key))
    return _checked_text(part)


def _checked_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a part must have a 'type', and its text must be a string")
    return value


def _check_content(given: str | list[Any]) -> str | list[Any]:
    read_content(given)
    return given


# Content that stays as it was sent, and that `read_content` is sure to accept.
GivenContent = Annotated[str | list[Any], AfterValidator(_check_content)]
