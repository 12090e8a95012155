"""Writes tools, calls and results as plain text, for a chat template that would leave them out.

Calls are written in Hermes' format, which the model is then asked to use too.
"""

import json

from router.conversation import Json

_LISTING = "These functions are at your disposal:\n<tools>\n{tools}\n</tools>"
_CALL = '<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
_EXAMPLE = _CALL.format(name="the_name", arguments='{"an_argument": "its value"}')
_HOW_TO_CALL = f"\nCall one by writing its name and its arguments like this:\n{_EXAMPLE}"


def with_calls_as_text(turns: list[Json]) -> list[Json]:
    """A result becomes a turn of the user's.

    Some templates insist that roles alternate, so a result is joined with the results or the
    user's turn that follow it.
    """
    groups: list[list[Json]] = []
    follows_result = False
    for turn in turns:
        plain = _plain_turn(turn)
        if follows_result and plain["role"] == "user":
            groups[-1].append(plain)
        else:
            groups.append([plain])
        follows_result = turn["role"] == "tool"
    return [_joined(group) for group in groups]


def with_tools_listed(turns: list[Json], tools: list[Json], explains_calls: bool) -> list[Json]:
    """The list goes at the end of the first turn, which is or becomes the system's."""
    lines = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    listing = _LISTING.format(tools=lines)
    if explains_calls:
        listing += _HOW_TO_CALL
    first, *rest = turns
    if first["role"] == "system":
        return [{"role": "system", "content": f"{first['content']}\n\n{listing}"}, *rest]
    return [{"role": "system", "content": listing}, *turns]


def _plain_turn(turn: Json) -> Json:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    if "tool_calls" not in turn:
        return turn
    plain = turn.copy()
    calls = [_call_as_text(call["function"]) for call in plain.pop("tool_calls")]
    plain["content"] = "\n".join(filter(None, [turn["content"], *calls]))
    return plain


def _call_as_text(function: Json) -> str:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return _CALL.format(name=function["name"], arguments=arguments)


def _joined(turns: list[Json]) -> Json:
    return turns[0] | {"content": "\n".join(turn["content"] for turn in turns)}
