"""The Messages API's `messages` and `system`, and the turns that they make."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.schema.body import Body, TolerantBody, reader_by_type
from router.api.schema.content import GivenContent, read_content
from router.conversation import ChatTurn, ToolCall

# Claude Code's system text begins with such a line. It differs in each request, which would
# defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class _TextBlock(TolerantBody):
    text: str = ""


class _ThinkingBlock(TolerantBody):
    thinking: str = ""


class _ToolUseBlock(TolerantBody):
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}

    def to_call(self) -> ToolCall:
        return ToolCall(id=self.id, name=self.name, arguments=self.input)


class _ToolResultBlock(TolerantBody):
    tool_use_id: str = ""
    content: GivenContent = ""

    def to_turn(self) -> ChatTurn:
        content = read_content(self.content)
        return ChatTurn(
            role="tool",
            content=content.text,
            reasoning=content.reasoning,
            tool_call_id=self.tool_use_id,
        )


def _listed_blocks(content: object) -> object:
    """Plain text stands for one block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_read_block = reader_by_type(
    {
        "text": _TextBlock,
        "thinking": _ThinkingBlock,
        "redacted_thinking": _ThinkingBlock,  # It has no text, so it adds nothing to its turn.
        "tool_use": _ToolUseBlock,
        "tool_result": _ToolResultBlock,
    }
)
_Block = Annotated[
    _TextBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock, BeforeValidator(_read_block)
]
ContentBlocks = Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(_listed_blocks)]


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: ContentBlocks

    def to_turns(self) -> list[ChatTurn]:
        """Each tool's result is a turn of its own. The other blocks make one turn, after those."""
        texts = []
        thoughts = []
        calls = []
        results = []
        for block in self.content:
            match block:
                case _TextBlock():
                    texts.append(block.text)
                case _ThinkingBlock() if block.thinking:
                    thoughts.append(block.thinking)
                case _ToolUseBlock():
                    calls.append(block.to_call())
                case _ToolResultBlock():
                    results.append(block.to_turn())
        if results and not texts:
            return results
        own_turn = ChatTurn(
            role=self.role,
            content="\n".join(texts),
            reasoning="\n".join(thoughts) or None,
            tool_calls=calls,
        )
        return [*results, own_turn]


def to_turns(system: ContentBlocks, messages: list[InputMessage]) -> list[ChatTurn]:
    turns = []
    given_texts = (block.text for block in system if isinstance(block, _TextBlock))
    if texts := [text for text in given_texts if not text.startswith(_BILLING_LINE)]:
        turns.append(ChatTurn(role="system", content="\n".join(texts)))
    for message in messages:
        turns += message.to_turns()
    return turns
