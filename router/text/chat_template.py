"""Renders a conversation, with its tools and their results, as the model's prompt."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from router.errors import ApiError
from router.request import Conversation, Json
from router.text.control_tokens import ControlTokens
from router.text.tool_calls import HERMES, LLAMA3, ToolCallFormat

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
    """If the template has no tool format that we know, we describe the tools in Hermes' format."""

    def __init__(self, tokenizer: Any, trust_messages: bool) -> None:
        self._tokenizer = tokenizer
        # transformers would obey these rather than pass them on, and one replaces the template.
        taken = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*taken, "conversations", "messages"} - {"documents"}
        markers = {} if trust_messages else _markers(tokenizer)
        self.controls = ControlTokens(tokenizer.backend_tokenizer, markers)
        self._own_format = self._probe()
        self.call_format = form = self._own_format or HERMES
        # A model's past turns come back with the tags that it wrote, and templates look for them.
        thinking = {text for text in markers.values() if "think" in text.lower()}
        self._model_tags = thinking | {form.opener, form.closer}

    def render(self, conversation: Conversation) -> str:
        """The client's text in the result is guarded. `controls` encodes it, or unguards it."""
        if reserved := self._reserved & conversation.template_kwargs.keys():
            message = f"chat_template_kwargs: {min(reserved)} is not a template's own variable."
            raise ApiError(message, "chat_template_kwargs")
        self.controls.check_size(conversation)
        guard, tags = self.controls.guard, self._model_tags
        messages = conversation.messages
        turns = [guard(turn, but=tags if turn["role"] == "assistant" else ()) for turn in messages]
        tools, continues = guard(conversation.tools), conversation.continue_final_message
        if self._own_format is None:
            turns, tools = _spell_out(turns, tools), []
        options = guard(conversation.template_kwargs) | {
            "add_generation_prompt": conversation.add_generation_prompt and not continues,
            "continue_final_message": continues,
        }
        try:
            return self._apply(turns, tools, options)
        except ApiError:
            if not tools:
                raise
        return self._apply(turns, list(map(_with_defaults, tools)), options)

    def _apply(self, turns: list[Json], tools: list[Json], options: Mapping[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        apply = self._tokenizer.apply_chat_template
        try:
            return apply(turns, tools or None, tokenize=False, **options)
        except Exception as error:  # A template is a program, and the request is its input.
            reason = self.controls.unguard(str(error))[:500]
            message = f"The model's chat template refused the messages: {reason}"
            raise ApiError(message, "messages") from None

    def _probe(self) -> ToolCallFormat | None:
        try:
            text = self._apply(_PROBE, [{"type": "function", "function": _PROBE_FUNCTION}], {})
        except ApiError:
            return None
        return next((form for form, sign in _SIGNS.items() if re.search(sign, text)), None)


def _markers(tokenizer: Any) -> dict[int, str]:
    """The special tokens, and the other added tokens that the template uses as tags."""
    source = str(tokenizer.chat_template)
    return {
        token: added.content
        for token, added in tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
        if added.special or (added.content.startswith(("<", "[")) and added.content in source)
    }


def _with_defaults(tool: Json) -> Json:
    """Some templates insist on a description or on parameters, which a client may leave out."""
    given = {key: value for key, value in tool["function"].items() if value is not None}
    defaults = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": defaults | given}


def _spell_out(turns: list[Json], tools: list[Json]) -> list[Json]:
    """The same conversation, with tools, calls and results as plain text."""
    runs: list[list[Json]] = []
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
            runs[-1].append(turn)
        else:
            runs.append([turn])
        after_result = is_result
    plain = [run[0] | {"content": "\n".join(turn["content"] for turn in run)} for run in runs]
    if tools:
        system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        plain.insert(0, {"role": "system", "content": system + _INSTRUCTIONS.format(tools=listed)})
    return plain


def _write_call(name: str, arguments: Json) -> str:
    body = HERMES.heads_of(name)[0] + json.dumps(arguments, ensure_ascii=False) + HERMES.tail
    return HERMES.opener + body + HERMES.closer
