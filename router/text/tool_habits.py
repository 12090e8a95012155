"""Learns at start how a chat template wants tool calls, by having it write one."""

import contextlib
import copy
import dataclasses
import itertools
import json
from collections.abc import Callable

from router.conversation import Json
from router.events import ToolCallArguments
from router.text.formats import FORMATS, Format
from router.text.parser import Parser

_QUESTION = "Go."
_DESCRIPTION = "Probes."
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS},
}
_CALL = {"id": "1", "type": "function", "function": {"name": "probe", "arguments": {"key": "v"}}}
_TURNS: list[Json] = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
]


class TemplateRefusal(Exception):
    """The chat template raised an error."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolHabits:
    form: Format
    wants_arguments_as_text: bool
    wants_none_for_no_content: bool  # in a turn that has calls
    lists_tools: bool = False  # Whether it writes the offered tools into the prompt.

    def fit(self, turns: list[Json]) -> None:
        """Rewrites past calls and their results, in place, as the template wants them."""
        new_ids: dict[str, str] = {}
        numbers = itertools.count()
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                function = call["function"]
                if self.form.call_id:
                    new_id = self.form.call_id.format(name=function["name"], number=next(numbers))
                    new_ids[call["id"]] = new_id
                    call["id"] = new_id
                if self.wants_arguments_as_text and not isinstance(function["arguments"], str):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if self.wants_none_for_no_content and "tool_calls" in turn:
                turn["content"] = turn["content"] or None
            answered_id = str(turn.get("tool_call_id"))
            if answered_id in new_ids:
                turn["tool_call_id"] = new_ids[answered_id]


def learn(render: Callable[[list[Json], list[Json]], str]) -> ToolHabits | None:
    """The first habits with which the template writes a call that can be read back, if any.

    `render` takes turns and tools, and may raise `TemplateRefusal`.
    """
    flags = (False, True)
    for wants_none, wants_text, form in itertools.product(flags, flags, FORMATS.values()):
        habits = ToolHabits(
            form=form, wants_arguments_as_text=wants_text, wants_none_for_no_content=wants_none
        )
        turns = copy.deepcopy(_TURNS)
        habits.fit(turns)
        with contextlib.suppress(TemplateRefusal):
            prompt = render(turns, [_TOOL])
            if _reads_call_back(form, prompt):
                return dataclasses.replace(habits, lists_tools=_DESCRIPTION in prompt)
    return None


def _reads_call_back(form: Format, prompt: str) -> bool:
    parser = Parser(form, {"probe": _PARAMETERS})
    parser.skip_to_calls()
    _, _, answer = prompt.rpartition(_QUESTION)
    events = parser.add(answer, last=True)
    arguments = "".join(event.text for event in events if isinstance(event, ToolCallArguments))
    return arguments.replace(" ", "") == '{"key":"v"}'
