"""The tools on offer, as a conversation loads, adds and removes them.

An agent with many tools defers most of them, and loads one when the model has searched for it.
Templates list their tools at the top of the prompt, where a change would cost the whole prefix
cache. So that list never changes, and the model is told of a later tool at the place where it came.
"""

import json
from collections.abc import Collection, Sequence

from router.api.schema.tools import ToolMode, ToolUse, by_name
from router.conversation import Tool


class Toolbox:
    def __init__(self, declared: Sequence[Tool], deferred_names: Collection[str]) -> None:
        self._declared = by_name(declared)
        self._listed = [tool for tool in declared if tool.name not in deferred_names]
        self._offered = by_name(self._listed)
        self._described = dict(self._offered)  # what the prompt has said of each name so far

    def add(self, tool: Tool) -> str:
        """Returns what the model is to be told."""
        self._offered[tool.name] = tool
        if self._described.get(tool.name) is tool:
            return f"The function {tool.name} can be called."
        self._described[tool.name] = tool
        definition = json.dumps(tool.listing["function"], ensure_ascii=False)
        return f"This function can now be called like the others: {definition}"

    def load(self, name: str) -> str:
        """Adds a tool that was defined earlier. Returns what the model is to be told."""
        tool = self._described.get(name) or self._declared.get(name)
        return self.add(tool) if tool else f"The function {name} is not available."

    def remove(self, name: str) -> str:
        """Returns what the model is to be told."""
        self._offered.pop(name, None)
        return f"The function {name} can no longer be called."

    def use(self, mode: ToolMode, chosen: Sequence[str] | None, may_call_many: bool) -> ToolUse:
        """Once the whole conversation has been read. A tool that is `chosen` need not be loaded."""
        named = {name: self._declared[name] for name in chosen or () if name in self._declared}
        # With every tool deferred, the model would have none to search with.
        offered = self._offered if self._described else self._declared
        return ToolUse(
            tools=list((named | offered).values()),
            listed_tools=self._listed,
            mode=mode,
            chosen_names=chosen,
            may_call_many=may_call_many,
        )
