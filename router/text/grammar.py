"""Structured output: writes a constraint as one grammar, and checks that workers can afford it."""

import contextlib
import json
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping

import msgspec

from router.errors import ApiError, ClientLeft
from router.request import Constraint, Json
from router.text import grammar_trial, json_schema
from router.text.tool_calls import ToolCallFormat
from workers.vocabulary import GrammarCompiler, Vocabulary

MAX_GRAMMAR_BYTES = 128 << 10
MAX_COMPILE_S = 0.1

_REMEMBERED = 256
_MOST_BISECTIONS = 32

_OBJECT = {"type": "object"}
# Left free, a model that is denied the token it wants may write white space for ever.
_SPACE = r" |\n[ \t]{0,40}"


class GrammarWriter:
    """Any thread may ask what is `known`, but only one at a time may `write`."""

    def __init__(self, vocabulary: Vocabulary, form: ToolCallFormat) -> None:
        self._form, self._compiler = form, GrammarCompiler(vocabulary)
        self._known: dict[bytes, str] = {}
        self._abandoned = threading.Event()
        # No text in a grammar matches a special token, so those have to be named by number.
        special = {vocabulary.tokens[token]: token for token in vocabulary.special}
        marks = filter(None, (form.opener, form.closer, form.herald))
        self._marks = {mark: special[mark.encode()] for mark in marks if mark.encode() in special}

    def known(self, constraint: Constraint) -> str | None:
        return self._known.get(constraint.key)

    def write(self, constraint: Constraint, abandoned: threading.Event | None = None) -> str:
        """A new constraint takes a tenth of a second or more, unless it is `abandoned`."""
        if grammar := self.known(constraint):
            return grammar
        self._abandoned, answer = abandoned or threading.Event(), None
        if constraint.answer:
            with _blamed_on("response_format"):
                (answer,) = self._rules([constraint.answer.definition], constraint.answer.strict)
                grammar = self._compile(f"start: {answer}")
        if constraint.functions:
            with _blamed_on("tools"):
                grammar = self._compile_calls(constraint, answer)
        assert grammar is not None
        if len(self._known) == _REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[constraint.key] = grammar
        return grammar

    def _compile_calls(self, constraint: Constraint, answer: str | None) -> str:
        """A strict function's schema must compile. Bisect the others, to keep those that do."""

        def rules(names: list[str], strict: bool) -> dict[str, str]:
            schemas = [functions[name].definition | _OBJECT for name in names]
            return dict(zip(names, self._rules(schemas, strict), strict=True))

        def compile_with(names: list[str]) -> str:
            return self._compile(self._with_calls(constraint, answer, strict | rules(names, False)))

        functions = constraint.functions
        strict = rules([name for name, schema in functions.items() if schema.strict], True)
        loose = [name for name in functions if constraint.must_call and name not in strict]
        with contextlib.suppress(json_schema.Unenforceable):
            if loose:
                return compile_with(loose)
        grammar, kept, doubtful = compile_with([]), list[str](), deque(_halves(loose))
        for _ in range(_MOST_BISECTIONS):
            if not doubtful:
                break
            some = doubtful.popleft()
            try:
                grammar = compile_with(kept + some)
                kept += some
            except json_schema.Unenforceable:
                doubtful += _halves(some)
        return grammar

    def _with_calls(
        self, constraint: Constraint, answer: str | None, arguments: Mapping[str, str]
    ) -> str:
        form, calls = self._form, []
        for name in constraint.functions:
            heads = " | ".join(map(json.dumps, form.heads_of(name)))
            calls.append(f"({heads}) {arguments.get(name, 'any_object')}")
        opener = self._mark(form.opener)
        if form.herald in self._marks:
            opener = f"{self._mark(form.herald)}? {opener}"
        more = f' ("\\n" {opener} call)*' if form.opener and constraint.may_call_many else ""
        rules = [
            f"call: ({' | '.join(calls)}) {json.dumps(form.tail)} {self._mark(form.closer)}",
            f"any_object: {_rule(_OBJECT, True)}",
            f"calls: call{more}",
        ]
        if constraint.must_call:
            rules.append(f"start: {opener} calls")
        elif answer:
            rules.append(f"start: {opener} calls | {answer}")
        elif form.opener:
            by_token = f"| TEXT? {opener} calls" if form.opener in self._marks else ""
            rules.append(f"start: TEXT? | spelled calls {by_token}")
            rules.append(f"spelled[lazy]: TEXT? {json.dumps(form.opener)}")
            rules.append("TEXT: /(?s:.+)/")
        else:
            heads = "|".join(_regex(h) for f in constraint.functions for h in form.heads_of(f))
            rules.append(f"start: TEXT? | {opener} calls")
            rules.append(f"TEXT: /(?s:.+)/ & ~/({heads})(?s:.*)/")
        return "\n".join(rules)

    def _mark(self, text: str) -> str:
        return f"<[{self._marks[text]}]>" if text in self._marks else text and json.dumps(text)

    def _rules(self, schemas: list[Json], strict: bool) -> list[str]:
        def check(small: list[Json]) -> list[bool]:
            return self._try([f"start: {_rule(each, False)}" for each in small])

        _check_size(msgspec.json.encode(schemas))
        return [_rule(each, strict) for each in json_schema.prepare(schemas, strict, check)]

    def _compile(self, grammar: str) -> str:
        _check_size(grammar.encode())
        self._try([grammar])
        start_s = time.thread_time()
        matcher = self._compiler.compile(grammar)
        if matcher.is_error():
            raise json_schema.Unenforceable(_cause(matcher.get_error()))
        if time.thread_time() - start_s > MAX_COMPILE_S:
            raise json_schema.Unenforceable(_TOO_COMPLEX)
        return grammar

    def _try(self, grammars: list[str]) -> list[bool]:
        if self._abandoned.is_set():
            raise ClientLeft
        if (verdicts := grammar_trial.compiles(grammars)) is None:
            raise json_schema.Unenforceable(_TOO_COMPLEX)
        return verdicts


_TOO_COMPLEX = (
    f"it is too complex. It must compile in {MAX_COMPILE_S} s, and its references must not run "
    "hundreds deep."
)


@contextlib.contextmanager
def _blamed_on(field: str) -> Iterator[None]:
    try:
        yield
    except json_schema.Unenforceable as error:
        raise ApiError(f"{field}: the schema cannot be used: {error}", field) from None


def _check_size(text: bytes) -> None:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise json_schema.Unenforceable(f"it is over {MAX_GRAMMAR_BYTES >> 10} KiB.")


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [names[:middle], names[middle:]] if middle else []


def _rule(definition: Json, strict: bool) -> str:
    options = {"whitespace_pattern": _SPACE, "lenient": not strict}
    return "%json " + msgspec.json.encode(definition | {"x-guidance": options}).decode()


def _regex(text: str) -> str:
    return re.sub(r"[{./]", r"\\\g<0>", text)


def _cause(error: str) -> str:
    """llguidance's message, less its place in a grammar that the client never saw."""
    if error.startswith("NoExtension"):
        return "no JSON satisfies it"
    cause = re.split(r"\n\s*\d+ \||<non-verbose/>", error)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())
    return cause if len(cause) < 500 else f"{cause[:250]} ... {cause[-250:]}"
