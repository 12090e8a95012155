"""A conversation's turns and tools, whichever API they came by."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]
Speaker = Literal["system", "user", "assistant", "tool"]

# Models know only functions, so a tool that takes free text is a function of this one parameter.
TEXT_PARAMETER = "input"


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model made in an earlier turn."""

    id: str
    name: str
    arguments: Json | str  # Text if they are not a JSON object, as when the call was cut short.

    def for_template(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, kw_only=True)
class ChatTurn:
    role: Speaker
    content: str
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # the call that a tool's turn answers
    # Fields that only a chat template understands, such as the speaker's `name`.
    template_fields: Json = dataclasses.field(default_factory=dict)
    # The client's name for its content, if a part of that, such as an image, has been left out.
    lacking_field: str = ""

    def for_template(self) -> Json:
        """Templates ask whether a key is present, so a field that is not set gets no key."""
        turn: Json = {"role": self.role, "content": self.content}
        if self.tool_calls:
            turn["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.tool_call_id is not None:
            turn["tool_call_id"] = self.tool_call_id
        turn |= self.template_fields
        if self.reasoning is not None:
            turn["reasoning_content"] = self.reasoning
        return turn


@dataclass(frozen=True)
class Pattern:
    kind: Literal["regex", "choice", "grammar"]
    texts: list[str]  # the choices, or else the one regex or grammar


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A function that the client offers to the model."""

    name: str
    parameters: Json  # a JSON schema
    strict: bool
    # What the chat template is given. Templates print it, so its keys and their order matter.
    listing: Json
    text_pattern: Pattern | None = None  # what its TEXT_PARAMETER must match


@dataclass(frozen=True, kw_only=True)
class Conversation:
    turns: Sequence[ChatTurn]
    field: str  # The client's name for the turns, which errors use.
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Json = dataclasses.field(default_factory=dict)
    # "none" turns thinking off, "" turns it on with no named effort, and None leaves it alone.
    reasoning_effort: str | None = None
    may_drop_turns: bool = False  # Whether its oldest turns may be left out to make it fit.
