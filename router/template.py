"""Writes a conversation, with its tools and their results, as the model's prompt."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from router import schema
from router.calls import HERMES, LLAMA3, CallFormat
from router.errors import ApiError

Json = dict[str, Any]

_INSTRUCTIONS = """These functions are at your disposal:
<tools>
{tools}
</tools>
Call one by writing its name and its arguments like this:
<tool_call>
{{"name": "the_name", "arguments": {{"an_argument": "its value"}}}}
</tool_call>"""

# How a template writes the call in `_PROBE` shows which format its model was trained on.
_SIGNS = {
    HERMES: r'<tool_call>\s*\{"name": "probe", "arguments": \{"key": "value"',
    LLAMA3: r'\{"name": "probe", "parameters": \{"key": "value"',
}
_PROBE_CALL = {"name": "probe", "arguments": {"key": "value"}}
_PROBE: list[Json] = [
    {"role": "user", "content": "Go."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "probe0000", "type": "function", "function": _PROBE_CALL}],
    },
]
_PROBE_FUNCTION = {
    "name": "probe",
    "description": "Probes.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "."}}},
}


class ChatTemplate:
    """A template that writes calls in no format of ours is not shown tools: we write Hermes'."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # transformers would obey these rather than pass them on, and one replaces the template.
        taken = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*taken, "conversations", "messages"} - {"documents"}
        self._own_format = self._probe()
        self.call_format = self._own_format or HERMES

    def render(self, messages: Sequence[schema.Message], body: schema.Conversation) -> str:
        if reserved := self._reserved & body.chat_template_kwargs.keys():
            message = f"chat_template_kwargs: {min(reserved)} is not a template's own variable."
            raise ApiError(message, "chat_template_kwargs")
        turns = [_turn(message) for message in messages]
        tools = [_describe(tool) for tool in body.shown_tools]
        if self._own_format is None:
            turns, tools = _spell_out(turns, tools), []
        options = body.chat_template_kwargs | {
            "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
            "continue_final_message": body.continue_final_message,
        }
        return self._apply(turns, tools, options)

    def _apply(self, turns: list[Json], tools: list[Json], options: Mapping[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        try:
            return self._tokenizer.apply_chat_template(
                turns, tools or None, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and the request is its input.
            message = f"The model's chat template refused the messages: {str(error)[:500]}"
            raise ApiError(message, "messages") from None

    def _probe(self) -> CallFormat | None:
        try:
            text = self._apply(_PROBE, [{"type": "function", "function": _PROBE_FUNCTION}], {})
        except ApiError:
            return None
        return next((form for form, sign in _SIGNS.items() if re.search(sign, text)), None)


def _turn(message: schema.Message) -> Json:
    turn = message.model_dump()
    # It is OpenAI's newer name for the same thing, and chat templates do not know it.
    if turn["role"] == "developer":
        turn["role"] = "system"
    if not turn["tool_calls"]:
        del turn["tool_calls"]  # Templates ask only whether the key is there.
    return turn


def _describe(tool: schema.Tool) -> Json:
    return {"type": "function", "function": tool.function.model_dump(exclude={"strict"})}


def _spell_out(turns: list[Json], tools: list[Json]) -> list[Json]:
    """The same conversation, with tools, calls and results as plain text."""
    plain: list[Json] = []
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            content = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": content}
        elif calls := turn.pop("tool_calls", None):
            written = [_write_call(**call["function"]) for call in calls]
            turn["content"] = "\n".join(filter(None, [turn["content"], *written]))
        if after_result and turn["role"] == "user":  # Some templates insist that roles alternate.
            plain[-1]["content"] += "\n" + turn["content"]
        else:
            plain.append(turn)
        after_result = is_result
    if tools:
        system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        plain.insert(0, {"role": "system", "content": system + _INSTRUCTIONS.format(tools=listed)})
    return plain


def _write_call(name: str, arguments: Json) -> str:
    body = HERMES.heads_of(name)[0] + json.dumps(arguments, ensure_ascii=False) + HERMES.tail
    return HERMES.opener + body + HERMES.closer
