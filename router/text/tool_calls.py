"""How models write tool calls, and a parser that separates them from streaming text."""

from collections.abc import Iterable
from dataclasses import dataclass

from router.events import Parsed, Text, ToolCallArguments, ToolCallStart


@dataclass(frozen=True)
class ToolCallFormat:
    """A call is `opener`, one of `heads`, a JSON object of arguments, `tail` and `closer`.

    Without an opener, only the very start of a message can be a call.
    """

    heads: tuple[str, ...]  # NAME stands for the function's
    tail: str
    opener: str = ""
    closer: str = ""
    herald: str = ""  # a special token that may come first

    def heads_of(self, name: str) -> list[str]:
        return [head.replace("NAME", name) for head in self.heads]


HERMES = ToolCallFormat(('\n{"name": "NAME", "arguments": ',), "}\n", "<tool_call>", "</tool_call>")
LLAMA3 = ToolCallFormat(
    ('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": '),
    "}",
    herald="<|python_tag|>",
)


class ToolCallParser:
    """What it returns adds up to the same however the text is cut. Content precedes all calls."""

    def __init__(self, form: ToolCallFormat, names: Iterable[str]) -> None:
        self.calls = 0
        self._anywhere = bool(form.opener)
        self._starts = {
            herald + form.opener + head: name
            for name in names
            for head in form.heads_of(name)
            for herald in {"", form.herald}
        }
        self._initials = {start[0] for start in self._starts}
        self._longest = max(map(len, self._starts))
        self._held = ""  # what may be the start of a call
        self._spaces: list[str] = []  # before that; a call would drop them
        self._has_content = False
        self._arguments: _ObjectScanner | None = None

    @property
    def is_inside_call(self) -> bool:
        return self._arguments is not None

    @property
    def is_holding(self) -> bool:
        return bool(self._held or self._spaces)

    def add(self, text: str, last: bool) -> list[Parsed]:
        events: list[Parsed] = []
        text, self._held = self._held + text, ""
        while text:
            parse = self._parse_arguments if self._arguments else self._find_call
            text = parse(text, events)
        if last and not self.calls:
            events.append(Text("".join(self._spaces) + self._held))
        return events

    def _find_call(self, text: str, events: list[Parsed]) -> str:
        at, start = self._next_start(text)
        # The space between the content and a call belongs to neither.
        content = text[:at].rstrip()
        if content and not self.calls:
            events.append(Text("".join(self._spaces) + content))
            self._has_content = True
        if content or start:
            self._spaces.clear()
        if start is None:
            self._spaces += filter(None, [text[len(content) : at]])
            self._held = text[at:]
            return ""
        events.append(ToolCallStart(self.calls, self._starts[start]))
        self.calls += 1
        self._arguments = _ObjectScanner()
        return text[at + len(start) :]

    def _next_start(self, text: str) -> tuple[int, str | None]:
        """Where a call starts and with what, or else where one may yet turn out to start."""
        at_start = not (self._has_content or self._spaces or self.calls)
        for at in range(len(text) if self._anywhere else at_start):
            if text[at] not in self._initials:
                continue
            rest = text[at : at + self._longest]
            for start in self._starts:
                if rest.startswith(start):
                    return at, start
            if any(start.startswith(rest) for start in self._starts):
                return at, None
        return len(text), None

    def _parse_arguments(self, text: str, events: list[Parsed]) -> str:
        assert self._arguments is not None
        end = self._arguments.find_end(text)
        events.append(ToolCallArguments(self.calls - 1, text[:end]))
        if end is None:
            return ""
        self._arguments = None
        return text[end:]


class _ObjectScanner:
    def __init__(self) -> None:
        self._depth = 0
        self._quoted = self._escaped = False

    def find_end(self, text: str) -> int | None:
        """Where in this stretch of a JSON object's text the object ends, if it does."""
        for at, char in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif char == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = char == "\\"
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth <= 0:
                    return at + 1
        return None
