"""The items of the Responses API's `input`, and the turns that they make."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, TypeAdapter, model_validator

from router.api.responses.tools import qualified_name
from router.api.schema.body import Body, TolerantBody, reader_by_type
from router.api.schema.content import Content, GivenContent, read_arguments, read_content, read_text
from router.conversation import ChatTurn, Speaker, ToolCall


@dataclass
class _TurnDraft:
    """A turn to which later items may still be added."""

    role: Speaker
    content: Content = field(default_factory=Content)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None

    def to_turn(self) -> ChatTurn:
        return ChatTurn(
            role=self.role,
            content=self.content.text,
            reasoning=self.content.reasoning,
            tool_calls=self.tool_calls,
            tool_call_id=self.tool_call_id,
        )


class MessageItem(TolerantBody):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: GivenContent = ""

    def to_draft(self) -> _TurnDraft:
        role: Speaker = "system" if self.role == "developer" else self.role
        return _TurnDraft(role, read_content(self.content))


class _ReasoningItem(TolerantBody):
    type: Literal["reasoning"]
    content: str | list[Any] = ""
    summary: list[dict[str, Any]] = []

    @model_validator(mode="after")
    def _has_only_text(self) -> Self:
        self._thoughts()
        return self

    def to_draft(self) -> _TurnDraft:
        return _TurnDraft("assistant", Content(thoughts=self._thoughts()))

    def _thoughts(self) -> list[str]:
        parts = self.content or self.summary
        if isinstance(parts, str):
            return [parts]
        return [read_text(part.get("text") if isinstance(part, dict) else part) for part in parts]


class _CallItem(TolerantBody):
    type: Literal["function_call"]
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""

    def to_draft(self) -> _TurnDraft:
        call = ToolCall(
            id=self.call_id,
            name=qualified_name(self.namespace, self.name),
            arguments=read_arguments(self.arguments),
        )
        return _TurnDraft("assistant", tool_calls=[call])


class _CallOutputItem(TolerantBody):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: GivenContent = ""

    def to_draft(self) -> _TurnDraft:
        return _TurnDraft("tool", read_content(self.output), tool_call_id=self.call_id)


_read_whole_item = reader_by_type(
    {
        "message": MessageItem,
        "function_call": _CallItem,
        "function_call_output": _CallOutputItem,
        "reasoning": _ReasoningItem,
    },
    default="message",
)


def _read_item(data: object) -> Body:
    is_reference = isinstance(data, dict) and "id" in data and data.keys() <= {"id", "type"}
    if is_reference:
        raise ValueError(
            "an item cannot be named by its id. Send it whole, or use previous_response_id"
        )
    return _read_whole_item(data)


Item = Annotated[
    MessageItem | _ReasoningItem | _CallItem | _CallOutputItem, BeforeValidator(_read_item)
]
read_items = TypeAdapter(list[Item]).validate_python


def to_turns(items: Iterable[Item]) -> list[ChatTurn]:
    """Joins neighbouring items of the assistant into one turn, and likewise those of the system.

    An answer's reasoning, text and calls are separate items, but one turn to a chat template. And
    many templates take only one system turn.
    """
    drafts: list[_TurnDraft] = []
    for item in items:
        draft = item.to_draft()
        has_same_role = bool(drafts) and drafts[-1].role == draft.role
        if has_same_role and draft.role in ("assistant", "system"):
            drafts[-1].content.extend(draft.content)
            drafts[-1].tool_calls += draft.tool_calls
        else:
            drafts.append(draft)
    return [draft.to_turn() for draft in drafts]
