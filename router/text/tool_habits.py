"""Learns at start how a chat template wants tool calls, by having it write one."""

import contextlib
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
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS},
}
_FUNCTION = {"name": "probe", "arguments": {"key": "v"}}
_CALL = {"id": "call00000", "type": "function", "function": _FUNCTION}
_TURNS: list[Json] = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Done.", "tool_call_id": _CALL["id"]},
]
_LONGEST_QUOTE = 200

# It takes turns and tools, and may raise `TemplateRefusal`.
_Render = Callable[[list[Json], list[Json]], str]


class TemplateRefusal(Exception):
    """The chat template raised an error."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolHabits:
    form: Format
    wants_arguments_as_text: bool
    wants_none_for_no_content: bool  # in a turn that has calls
    lists_tools: bool = False  # Whether it writes the offered tools into the prompt.

    def fitted(self, turns: list[Json]) -> list[Json]:
        """The turns, with their calls and results as the template wants them."""
        new_ids: dict[str, str] = {}
        numbers = itertools.count()
        fitted = [turn.copy() for turn in turns]
        for turn in fitted:
            if given := turn.get("tool_calls"):
                turn["tool_calls"] = [self._fitted_call(call, next(numbers)) for call in given]
                for old, new in zip(given, turn["tool_calls"], strict=True):
                    new_ids[old["id"]] = new["id"]
                if self.wants_none_for_no_content:
                    turn["content"] = turn["content"] or None
            answered_id = str(turn.get("tool_call_id"))
            if answered_id in new_ids:
                turn["tool_call_id"] = new_ids[answered_id]
        return fitted

    def _fitted_call(self, call: Json, number: int) -> Json:
        function = call["function"].copy()
        if self.wants_arguments_as_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        new_id = self.form.call_id.format(name=function["name"], number=number)
        return call | {"id": new_id or call["id"], "function": function}


def learn(render: _Render) -> ToolHabits | None:
    """The first habits with which the template writes a call that can be read back, if any."""
    flags = (False, True)
    for wants_none, wants_text, form in itertools.product(flags, flags, FORMATS.values()):
        habits = ToolHabits(
            form=form, wants_arguments_as_text=wants_text, wants_none_for_no_content=wants_none
        )
        with contextlib.suppress(TemplateRefusal):
            prompt = render(habits.fitted(_TURNS), [PROBE_TOOL])
            if _reads_call_back(form, prompt):
                return dataclasses.replace(habits, lists_tools=_DESCRIPTION in prompt)
    return None


def why_unknown(render: _Render) -> str:
    """Why `learn` has found nothing, as the end of a sentence about the template."""
    try:
        prompt = render(_TURNS, [PROBE_TOOL])
    except TemplateRefusal as refusal:
        return f"refuses a call ({str(refusal)[:_LONGEST_QUOTE]})"
    _, _, answer = prompt.rpartition(_QUESTION)
    if "probe" not in answer:
        return "leaves calls out"
    return f"writes a call in an unknown way ({answer[:_LONGEST_QUOTE]!r})"


def _reads_call_back(form: Format, prompt: str) -> bool:
    parser = Parser(form, {"probe": _PARAMETERS})
    parser.skip_to_calls()
    _, _, answer = prompt.rpartition(_QUESTION)
    events = parser.add(answer, last=True)
    arguments = "".join(event.text for event in events if isinstance(event, ToolCallArguments))
    return form.telltale in answer and arguments.replace(" ", "") == '{"key":"v"}'
