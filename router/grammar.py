"""Says `response_format` and `tools` as one grammar, and checks that workers can afford it."""

import contextlib
import json
import re
import time
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from router import schema, trial
from router.calls import CallFormat
from router.errors import ApiError

MAX_GRAMMAR_BYTES = 128 << 10
# A worker compiles a new grammar between two steps, and its streams wait meanwhile.
MAX_COMPILE_S = 0.1

_REMEMBERED = 256
_MOST_SIFTINGS = 32

# With forcing, every mask tokenizes all the text that must come next, however long that is.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_ANY_OBJECT = {"type": "object"}
# Left free, a model that is denied the token it wants may write white space for ever.
_SPACE = r" |\n[ \t]{0,40}"


class Unchecked(Exception):
    """The grammar is new, and the caller did not have the time to check it."""


class GrammarWriter:
    """Any thread may write a grammar, but only one at a time may check a new one."""

    def __init__(self, folder: Path, form: CallFormat, visible: Collection[int]) -> None:
        """`visible` are the added tokens that are shown as text, such as <think>."""
        self._form = form
        self._known: dict[str, str] = {}  # by the rules that were asked for
        self._tokenizer: LLTokenizer | None = None
        self._marks: dict[str, int] = {}
        try:
            # Workers read the same file. This holds the GIL, so it cannot wait for a request.
            self._tokenizer = tokens = LLTokenizer((folder / "tokenizer.json").read_text("utf-8"))
        except (OSError, ValueError):
            return
        # No text in a grammar matches a special token, so those have to be named by number.
        for mark in (form.opener, form.closer, form.herald):
            found = tokens.tokenize_str(mark, parse_special=True)
            if len(found) == 1 and tokens.is_special_token(found[0]):
                self._marks[mark] = found[0]
        self._tags = sorted(set(filter(tokens.is_special_token, visible)) - {*self._marks.values()})

    def write(self, body: schema.Generation, may_check: bool = True) -> str | None:
        functions = body.callable if isinstance(body, schema.Chat) else []
        if not functions and body.response_format.type == "text":
            return None
        field = "tools" if functions else "response_format"
        if self._tokenizer is None:
            raise ApiError(f"{field} needs a tokenizer.json that this model lacks.", field)
        answer = None
        if body.response_format.type != "text":
            given = body.response_format.json_schema
            answer = _json(given.definition, given.strict) if given else _json(_ANY_OBJECT, True)
        asked = f"start: {answer}"
        if isinstance(body, schema.Chat) and functions:
            asked = self._with_calls(body, answer, _enforced(body))
        # Two requests may ask for the same, and differ in how much of it they insist on.
        key = asked + str([function.strict for function in functions])
        if grammar := self._known.get(key):
            return grammar
        if not may_check:
            raise Unchecked
        if answer:
            grammar = self._compile(f"start: {answer}", "response_format")
        if isinstance(body, schema.Chat) and functions:
            grammar = self._compile_calls(body, answer)
        assert grammar is not None
        if len(self._known) == _REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[key] = grammar
        return grammar

    def _compile_calls(self, body: schema.Chat, answer: str | None) -> str:
        """Only a strict function is promised its schema. The others keep theirs if they can."""
        kept = [function for function in body.callable if function.strict]
        loose = [function for function in _enforced(body) if not function.strict]
        with contextlib.suppress(ApiError):
            if loose:
                return self._compile(self._with_calls(body, answer, kept + loose), "tools")
        grammar = self._compile(self._with_calls(body, answer, kept), "tools")
        doubtful = deque(_halves(loose))
        for _ in range(_MOST_SIFTINGS):
            if not doubtful:
                break
            some = doubtful.popleft()
            try:
                grammar = self._compile(self._with_calls(body, answer, kept + some), "tools")
                kept += some
            except ApiError:
                doubtful += _halves(some)
        return grammar

    def _with_calls(
        self, body: schema.Chat, answer: str | None, enforced: Sequence[schema.Function]
    ) -> str:
        form = self._form
        schemas = {f.name: _json(f.parameters | _ANY_OBJECT, f.strict) for f in enforced}
        calls = []
        for function in body.callable:
            heads = " | ".join(map(json.dumps, form.heads_of(function.name)))
            calls.append(f"({heads}) {schemas.get(function.name, 'any_object')}")
        opener = self._mark(form.opener)
        if form.herald in self._marks:
            opener = f"{self._mark(form.herald)}? {opener}"
        rules = [
            f"call: ({' | '.join(calls)}) {json.dumps(form.tail)} {self._mark(form.closer)}",
            f"any_object: {_json(_ANY_OBJECT, True)}",
            "calls: call"
            + (f' ("\\n" {opener} call)*' if form.opener and body.may_call_many else ""),
        ]
        if body.must_call:
            rules.append(f"start: {opener} calls")
        elif answer:
            rules.append(f"start: {opener} calls | {answer}")
        elif form.opener:
            rules += self._text_then_calls(opener)
        else:
            heads = "|".join(_regex(h) for f in body.callable for h in form.heads_of(f.name))
            rules.append(f"start: TEXT? | {opener} calls")
            rules.append(f"TEXT: /(?s:.+)/ & ~/({heads})(?s:.*)/")
        return "\n".join(rules)

    def _text_then_calls(self, opener: str) -> list[str]:
        tags = f"(TEXT? <[{','.join(map(str, self._tags))}]>)*" if self._tags else ""
        by_token = f"| TEXT? {opener} calls" if self._form.opener in self._marks else ""
        return [
            f"start: {tags} (TEXT? | spelled calls {by_token})",
            f"spelled[lazy]: TEXT? {json.dumps(self._form.opener)}",
            "TEXT: /(?s:.+)/",
        ]

    def _mark(self, text: str) -> str:
        return f"<[{self._marks[text]}]>" if text in self._marks else text and json.dumps(text)

    def _compile(self, rules: str, field: str) -> str:
        grammar = _OPTIONS + rules
        if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
            raise ApiError(f"{field}: the schema is over {MAX_GRAMMAR_BYTES >> 10} KiB.", field)
        too_complex = ApiError(
            f"{field}: the schema is too complex. It must compile in {MAX_COMPILE_S} s, and its "
            "references must not run hundreds deep.",
            field,
        )
        if not trial.survives(grammar):
            raise too_complex
        assert self._tokenizer is not None
        start_s, limits = time.thread_time(), LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ApiError(f"{field}: the schema cannot be used: {_cause(matcher)}", field)
        if time.thread_time() - start_s > MAX_COMPILE_S:
            raise too_complex
        return grammar


def _enforced(body: schema.Chat) -> list[schema.Function]:
    return [function for function in body.callable if function.strict or body.must_call]


def _halves(functions: list[schema.Function]) -> list[list[schema.Function]]:
    middle = len(functions) // 2
    return [functions[:middle], functions[middle:]] if middle else []


def _json(definition: dict[str, Any], strict: bool) -> str:
    options = {"whitespace_pattern": _SPACE, "lenient": not strict}
    return "%json " + msgspec.json.encode(definition | {"x-guidance": options}).decode()


def _regex(text: str) -> str:
    return re.sub(r"[{./]", r"\\\g<0>", text)


def _cause(matcher: LLMatcher) -> str:
    """llguidance's message, less its place in a grammar that the client never saw."""
    if matcher.get_error().startswith("NoExtension"):
        return "no JSON satisfies it"
    cause = re.split(r"\n\s*\d+ \||<non-verbose/>", matcher.get_error())[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())
    return cause if len(cause) < 500 else f"{cause[:250]} ... {cause[-250:]}"
