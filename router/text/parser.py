"""Separates a model's streaming text into thinking, content and tool calls.

What it returns adds up to the same however the text is cut, and no text is read more than a bounded
number of times. Thinking comes first, then content, and then calls.
"""

from collections.abc import Callable, Mapping

from router.events import Parsed, Reasoning, Text, ToolCallArguments, ToolCallStart
from router.request import Json, Thinking
from router.text import arguments
from router.text.formats import Format, Thoughts
from router.text.marks import Found, marks

BLANK_LINE = "\n\n"


class Parser:
    def __init__(
        self,
        form: Format,
        functions: Mapping[str, Json],
        thoughts: Thoughts | None = None,
        thinking: Thinking = Thinking.OVER,
        is_verbatim: bool = False,
    ) -> None:
        """If the answer `is_verbatim`, only a blank line after the thinking is not a part of it."""
        self._is_verbatim = is_verbatim
        self.calls = 0
        self._form = form
        self._functions = functions
        self._thoughts = thoughts = thoughts or Thoughts("", "")
        self._may_think = thinking is Thinking.POSSIBLE
        heads = form.heads if functions else ()
        self._first = [
            herald + form.opener + head for head in heads for herald in {"", form.herald}
        ]
        self._in_content = marks(form.boundary, *self._first * bool(form.opener))
        self._initials = {mark[0] for mark in (form.boundary, form.opener * bool(heads)) if mark}
        self._next = marks(*((form.separator or "") + head for head in heads))
        self._state: Callable[[str], str] = self._at_start
        if thinking is Thinking.OPEN:
            self._state = self._in_thoughts
        self._reader: arguments.Reader | None = None
        self._events: list[Parsed] = []
        self.held = ""  # what may be the start of a mark
        self._spaces: list[str] = []  # before that; a mark would drop them
        self._trims = thinking is Thinking.OPEN  # the white space that comes next

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_thoughts

    @property
    def is_inside_call(self) -> bool:
        return self._reader is not None

    @property
    def is_holding(self) -> bool:
        return bool(self.held or self._spaces)

    def add(self, text: str, last: bool) -> list[Parsed]:
        text, self.held, self._events = self.held + text, "", []
        while text:
            text = self._state(text)
        if last and not self.calls:
            is_mark = self.held and self._form.boundary.startswith(self.held)
            self._say(self.held * (not is_mark))
            if not self.is_thinking:
                self._events.append(Text("".join(self._spaces)))
        return self._events

    def skip_to_calls(self) -> None:
        """Look for a call anywhere, as if one had just ended."""
        self._next, self._state = (
            marks(*(self._form.opener + h for h in self._form.heads)),
            self._between,
        )

    def _at_start(self, text: str) -> str:
        """Of a message. What the text begins with says what kind it is."""
        form, opener = self._form, f"~{self._thoughts.opener}" * self._may_think
        if self._trims and not (form.boundary or (text := text.lstrip())):
            return ""
        starts = marks(opener, *form.text_heads, *self._first * (not form.opener))
        found = starts.find(text, anywhere=False)
        if found.mark == opener:
            self._state = self._in_thoughts
            self._trims = True
        elif found.mark in form.text_heads:
            self._state = self._in_text
        elif not found.start and not found.mark:
            self.held = text
            return ""
        elif not self._starts_call(found):
            self._state = self._in_text
            return text
        return text[found.end :]

    def _in_thoughts(self, text: str) -> str:
        closer = self._thoughts.closer
        found = marks(closer).find(text) if closer[0] in text else Found(len(text))
        self._say(text[: found.start])
        if found.mark:
            has_blank_line = self._is_verbatim and not self._form.boundary
            self._state = self._at_blank_line if has_blank_line else self._at_start
            self._trims = not self._is_verbatim
            self._may_think = bool(self._form.boundary)
            self._spaces.clear()
        return self._rest(text, found)

    def _at_blank_line(self, text: str) -> str:
        if text != BLANK_LINE and BLANK_LINE.startswith(text):
            self.held = text
            return ""
        self._state = self._at_start
        return text.removeprefix(BLANK_LINE)

    def _in_text(self, text: str) -> str:
        is_plain = self._initials.isdisjoint(text)
        found = Found(len(text)) if is_plain else self._in_content.find(text)
        self._say(text[: found.start])
        if found.mark == self._form.boundary:
            self._state = self._at_start
        elif found.mark and not self._starts_call(found):
            self._say(text[found.start : found.end])
        return self._rest(text, found)

    def _in_call(self, text: str) -> str:
        assert self._reader is not None
        piece, rest = self._reader.read(text)
        if piece:
            self._events.append(ToolCallArguments(self.calls - 1, piece))
        if rest is not None:
            self._reader, self._state = None, self._between
        return rest or ""

    def _between(self, text: str) -> str:
        self._starts_call(found := self._next.find(text))
        return self._rest(text, found)

    def _starts_call(self, found: Found) -> bool:
        if not found.mark or found.word not in self._functions:
            return False
        self._events.append(ToolCallStart(self.calls, found.word))
        self._reader = arguments.reader(self._form.arguments, self._functions[found.word])
        self.calls, self._state, self._spaces = self.calls + 1, self._in_call, []
        return True

    def _rest(self, text: str, found: Found) -> str:
        self.held = "" if found.mark else text[found.start :]
        return text[found.end :] if found.mark else ""

    def _say(self, text: str) -> None:
        """White space waits for what follows it, since before a mark it belongs to neither side."""
        text = text.lstrip() if self._trims else text
        is_thought = self.is_thinking
        said = text.rstrip() if is_thought or self._functions else text
        if said:
            whole, self._spaces, self._trims = "".join(self._spaces) + said, [], False
            self._events.append(Reasoning(whole) if is_thought else Text(whole))
        if len(said) < len(text):
            self._spaces.append(text[len(said) :])
