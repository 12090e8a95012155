"""Renders a conversation, with its tools and their results, as the model's prompt."""

import contextlib
import copy
import inspect
import itertools
import json
from collections.abc import Mapping
from typing import Any

from router.errors import ApiError
from router.events import ToolCallArguments
from router.request import Conversation, Json, Thinking
from router.settings import TextSettings
from router.text.control_tokens import ControlTokens
from router.text.formats import FORMATS, HARMONY, HERMES, THINK, THOUGHTS, Format
from router.text.parser import Parser

_LISTING = "These functions are at your disposal:\n<tools>\n{tools}\n</tools>"
_HERMES_CALL = '<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
_HOW_TO_CALL = (
    "\nCall one by writing its name and its arguments like this:\n"
    + _HERMES_CALL.format(name="the_name", arguments='{"an_argument": "its value"}')
)
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")

_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "."}},
}
_PROBE_FUNCTION = {"name": "probe", "description": "Probes.", "parameters": _PROBE_PARAMETERS}
_PROBE_CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "v"}},
}
_PROBE: list[Json] = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
]


class ChatTemplate:
    """If the template has no tool format that we know, we describe the tools in Hermes' format."""

    def __init__(self, tokenizer: Any, settings: TextSettings) -> None:
        self._tokenizer, self._defaults = tokenizer, settings.template_kwargs
        # transformers would obey these rather than pass them on, and one replaces the template.
        taken = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*taken, "conversations", "messages"} - {"documents"}
        markers = {} if settings.trust_messages else _markers(tokenizer)
        self.controls = ControlTokens(tokenizer.backend_tokenizer, markers)
        # What the template wants of a past call: its arguments as text, and None for no content.
        self._wants_text = self._wants_none = self._lists_tools = False
        self.own_format = self._probe()
        self.format = form = self.own_format or HERMES
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        self.source = str(tokenizer.chat_template)
        known = self.source + "".join(token.content for token in added)
        found = (each for each in THOUGHTS if each.closer in known or each.opener in known)
        self.thoughts = form.thoughts or next(found, THINK if settings.assumes_thinking else None)
        # A model's past turns come back with the tags that it wrote, and templates look for them.
        thinking = {text for text in markers.values() if "think" in text.lower()}
        self._model_tags = thinking | {"<tool_call>", "</tool_call>"}

    def render(self, conversation: Conversation) -> str:
        """The client's text in the result is guarded. `controls` encodes it, or unguards it."""
        variables = dict(self._defaults)
        if (effort := conversation.reasoning_effort) is not None:
            variables |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            variables |= {"reasoning_effort": effort} if effort else {}
        variables |= conversation.template_kwargs
        if reserved := self._reserved & variables.keys():
            message = f"chat_template_kwargs: {min(reserved)} is not a template's own variable."
            raise ApiError(message, "chat_template_kwargs")
        self.controls.check_size(conversation)
        guard, tags = self.controls.guard, self._model_tags
        messages = conversation.messages
        turns = [guard(turn, but=tags if turn["role"] == "assistant" else ()) for turn in messages]
        tools, continues = guard(conversation.tools), conversation.continue_final_message
        turns = self._as_wanted(turns, self.own_format) if self.own_format else _spell_out(turns)
        if tools and not (self.own_format and self._lists_tools):
            turns, tools = _list_tools(turns, tools, "" if self.own_format else _HOW_TO_CALL), []
        for turn in turns:
            if thought := next(filter(None, map(turn.get, _THOUGHT_KEYS)), None):
                turn |= dict.fromkeys(_THOUGHT_KEYS, thought)
                if self.format is HARMONY and "tool_calls" in turn and turn["content"]:
                    turn |= {"thinking": f"{thought}\n{turn['content']}", "content": ""}
        options = guard(variables) | {
            "add_generation_prompt": conversation.add_generation_prompt and not continues,
            "continue_final_message": continues,
        }
        try:
            return self._apply(turns, tools, options)
        except ApiError:
            if not tools:
                raise
        return self._apply(turns, list(map(_with_defaults, tools)), options)

    def thinking(self, conversation: Conversation, prompt: str) -> Thinking:
        """A template may open the thinking for its model, or close it at once."""
        if (thoughts := self.thoughts) is None:
            return Thinking.OVER
        if conversation.continue_final_message:
            begun = conversation.messages[-1]["content"]
            is_open = begun.rfind(thoughts.opener) > begun.rfind(thoughts.closer)
            return Thinking.OPEN if is_open else Thinking.OVER
        if prompt.rstrip().endswith(thoughts.opener):
            return Thinking.OPEN
        is_closed = prompt.rstrip().endswith(thoughts.closer) and not self.format.boundary
        return Thinking.OVER if is_closed else Thinking.POSSIBLE

    def _as_wanted(self, turns: list[Json], form: Format) -> list[Json]:
        ids, numbers = dict[str, str](), itertools.count()
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                function = call["function"]
                if form.call_id:
                    new = form.call_id.format(name=function["name"], number=next(numbers))
                    ids[call["id"]] = call["id"] = new
                if self._wants_text and not isinstance(function["arguments"], str):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if self._wants_none and "tool_calls" in turn:
                turn["content"] = turn["content"] or None
            if (old := str(turn.get("tool_call_id"))) in ids:
                turn["tool_call_id"] = ids[old]
        return turns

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

    def _probe(self) -> Format | None:
        """The format that reads a call back, as the template writes it."""
        tools, flags = [{"type": "function", "function": _PROBE_FUNCTION}], (False, True)
        for self._wants_none, self._wants_text in itertools.product(flags, flags):
            for form in FORMATS.values():
                with contextlib.suppress(ApiError):
                    text = self._apply(self._as_wanted(copy.deepcopy(_PROBE), form), tools, {})
                    parser = Parser(form, {"probe": _PROBE_PARAMETERS})
                    parser.skip_to_calls()
                    events = parser.add(text.rpartition("Go.")[2], last=True)
                    read = "".join(e.text for e in events if isinstance(e, ToolCallArguments))
                    if read.replace(" ", "") == '{"key":"v"}':
                        self._lists_tools = "Probes." in text
                        return form
        return None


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


def _spell_out(turns: list[Json]) -> list[Json]:
    """The same conversation, with calls and results as plain text."""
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
    return [run[0] | {"content": "\n".join(turn["content"] for turn in run)} for run in runs]


def _list_tools(turns: list[Json], tools: list[Json], advice: str) -> list[Json]:
    system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return [{"role": "system", "content": system + _LISTING.format(tools=listed) + advice}, *turns]


def _write_call(name: str, arguments: Json) -> str:
    return _HERMES_CALL.format(name=name, arguments=json.dumps(arguments, ensure_ascii=False))
