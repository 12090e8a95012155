"""Structured output: writes a constraint as one grammar, and checks that workers can afford it."""

import contextlib
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from router.errors import ApiError, ClientLeft
from router.request import Answer, Constraint, Json, Pattern, Schema, Thinking
from router.text import grammar_trial, json_schema
from router.text.formats import Format, Thoughts
from router.text.lark import TEXT, Rules, choice_rule, json_rule
from router.text.parser import BLANK_LINE
from workers.vocabulary import GrammarCompiler, Vocabulary

MAX_GRAMMAR_BYTES = 128 << 10
MAX_COMPILE_S = 0.1

# A translation is longer than its source: `\p{L}` alone becomes 4 KiB.
_MAX_WRITTEN_BYTES = 8 * MAX_GRAMMAR_BYTES
_REMEMBERED = 256
_MOST_BISECTIONS = 32
_MOST_BISECTING_S = 4.0  # of the trial processes' CPU time

_OBJECT = {"type": "object"}


class GrammarWriter:
    """Any thread may use it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        form: Format,
        thoughts: Thoughts | None,
        marks: Mapping[str, int],
    ) -> None:
        """`marks` are the special tokens that the two write."""
        self._form, self._thoughts, self._marks = form, thoughts, marks
        self._compiler = GrammarCompiler(vocabulary)
        self._special = sorted({*vocabulary.special, self._compiler.end_token})
        self._bracketed_tokens = {
            text.decode(errors="replace"): token
            for token, text in enumerate(vocabulary.tokens)
            if text.startswith(b"<") and text.endswith(b">")
        }
        self._known: dict[bytes, str] = {}
        self._known_lock = threading.Lock()
        self._writing = threading.local()  # has the `abandoned` of this thread's `write`

    def known(self, constraint: Constraint) -> str | None:
        return self._known.get(constraint.key)

    def write(self, constraint: Constraint, abandoned: threading.Event | None = None) -> str:
        """A new constraint takes a tenth of a second or more, unless it is `abandoned`."""
        if grammar := self.known(constraint):
            return grammar
        self._writing.abandoned = abandoned or threading.Event()
        answer = None
        if constraint.answer:
            kind = "schema" if isinstance(constraint.answer, Schema) else constraint.answer.kind
            with _blamed_on(constraint.field, kind):
                answer = self._answer(constraint.answer)
                grammar = self._compile(self._turn(replace(constraint, functions={}), answer, {}))
        if constraint.functions:
            with _blamed_on("tools", "schema"):
                grammar = self._compile_calls(constraint, answer)
        assert grammar is not None
        with self._known_lock:
            if len(self._known) >= _REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[constraint.key] = grammar
        return grammar

    def _compile_calls(self, constraint: Constraint, answer: str | None) -> str:
        """A strict function's schema must compile. Bisect the others, to keep those that do."""

        def prepared(names: list[str], strict: bool) -> dict[str, Json]:
            schemas = [functions[name].definition | _OBJECT for name in names]
            return dict(zip(names, self._prepare(schemas, strict), strict=True))

        def compile_with(names: list[str]) -> str:
            return self._compile(self._turn(constraint, answer, strict | prepared(names, False)))

        functions = constraint.functions
        strict = prepared([name for name, schema in functions.items() if schema.strict], True)
        loose = [name for name in functions if constraint.must_call and name not in strict]
        with contextlib.suppress(json_schema.Unenforceable):
            if loose:
                return compile_with(loose)
        grammar, kept, doubtful = compile_with([]), list[str](), deque(_halves(loose))
        began_s = _children_cpu_s()
        for _ in range(_MOST_BISECTIONS):
            if not doubtful or _children_cpu_s() - began_s > _MOST_BISECTING_S:
                break
            some = doubtful.popleft()
            try:
                grammar = compile_with(kept + some)
                kept += some
            except json_schema.Unenforceable:
                doubtful += _halves(some)
        return grammar

    def _turn(self, constraint: Constraint, answer: str | None, schemas: Mapping[str, Json]) -> str:
        """Any thinking, and then the answer or the calls."""
        form, rules, thoughts = self._form, Rules(self._marks), self._thoughts
        head = f"({' | '.join(map(rules.mark, form.text_heads))})" if form.text_heads else ""
        is_free = not (answer or constraint.must_call)
        options = [] if constraint.must_call else [f"{head} {rules.rule(answer or f'{TEXT}?')}"]
        if constraint.functions:
            calls = self._calls(rules, constraint, schemas, is_free and not (form.opener or head))
            herald = f"{rules.mark(form.herald)}? " if form.herald in self._marks else ""
            opener = (
                rules.until(form.opener) if is_free and form.opener else rules.mark(form.opener)
            )
            options.append(f"{herald}{opener} {calls}")
            if is_free and form.boundary:
                options.append(f"{head} {rules.until(form.boundary)} ({calls} | {options[0]})")
        body = rules.rule(" | ".join(options))
        if not thoughts or constraint.thinking is Thinking.OVER:
            return rules.grammar(body)
        if form.boundary:
            space = ""
        elif isinstance(constraint.answer, Pattern):
            # The answer's own white space counts, so it must be clear where the answer begins.
            space = f"{rules.mark(BLANK_LINE, lazy=True)}?"
        else:
            space = rules.mark("~")
        rest = f"{rules.until(thoughts.closer)} {space} {body}" + f" | {TEXT}?" * is_free
        if constraint.thinking is Thinking.OPEN:
            return rules.grammar(rest)
        opener = rules.mark("~" * (not form.boundary) + thoughts.opener, lazy=True)
        return rules.grammar(f"{opener} ({rest}) | {body}")

    def _calls(
        self, rules: Rules, constraint: Constraint, schemas: Mapping[str, Json], lazy: bool
    ) -> str:
        form, options = self._form, []
        for name, function in constraint.functions.items():
            heads = " | ".join(rules.mark(head, name, lazy) for head in form.heads)
            options.append(
                f"({heads}) {rules.arguments(form.arguments, schemas.get(name), function.strict)}"
            )
        call = rules.rule(f"({' | '.join(options)}) ({' | '.join(map(rules.mark, form.tails))})")
        is_alone = form.separator is None or not constraint.may_call_many
        more = "" if is_alone else f"({rules.mark(form.separator or '')} {call})*"
        # Some models end with a newline, which must not commit them to another call.
        return rules.rule(f"{call} {more} {rules.mark(form.closer + '~')}")

    def _answer(self, answer: Answer) -> str:
        if isinstance(answer, Schema):
            return json_rule(self._prepare([answer.definition], answer.strict)[0], answer.strict)
        _check_size("|".join(answer.texts).encode())
        if answer.kind == "choice":
            return choice_rule(answer.texts)
        (text,) = answer.texts
        with self._trial():
            if answer.kind == "regex":
                translation = grammar_trial.translate_regex(text)
            else:
                ids = self._bracketed_tokens
                named = {name: ids[name] for name in re.findall("<[^<>]+>", text) if name in ids}
                translation = grammar_trial.translate_grammar(text, named, self._special)
        if translation.error:
            raise json_schema.Unenforceable(_cause(translation.error))
        return f"%lark {{\n{translation.text}\n}}"

    def _prepare(self, schemas: list[Json], strict: bool) -> list[Json]:
        def check(small: list[Json]) -> list[bool]:
            return self._try([f"start: {json_rule(each, False)}" for each in small])

        def translate(patterns: list[str]) -> list[grammar_trial.Translation]:
            with self._trial():
                return grammar_trial.translate_schema_patterns(patterns)

        _check_size(msgspec.json.encode(schemas))
        return json_schema.prepare(schemas, strict, check, translate)

    def _compile(self, grammar: str) -> str:
        if len(grammar.encode()) > _MAX_WRITTEN_BYTES:
            raise json_schema.Unenforceable(_TOO_COMPLEX)
        self._try([grammar])
        start_s = time.thread_time()
        matcher = self._compiler.compile(grammar)
        if matcher.is_error():
            raise json_schema.Unenforceable(_cause(matcher.get_error()))
        if time.thread_time() - start_s > MAX_COMPILE_S:
            raise json_schema.Unenforceable(_TOO_COMPLEX)
        return grammar

    def _try(self, grammars: list[str]) -> list[bool]:
        with self._trial():
            return grammar_trial.compiles(grammars)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        if self._writing.abandoned.is_set():
            raise ClientLeft
        try:
            yield
        except grammar_trial.TooComplex:
            raise json_schema.Unenforceable(_TOO_COMPLEX) from None


_TOO_COMPLEX = (
    f"it is too complex. It must be read in {grammar_trial.MAX_TRANSLATION_S} s and compile in "
    f"{MAX_COMPILE_S} s, and its references must not run hundreds deep."
)


@contextlib.contextmanager
def _blamed_on(field: str, kind: str) -> Iterator[None]:
    try:
        yield
    except json_schema.Unenforceable as error:
        raise ApiError(f"{field}: the {kind} cannot be used: {error}", field) from None


def _check_size(text: bytes) -> None:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise json_schema.Unenforceable(f"it is over {MAX_GRAMMAR_BYTES >> 10} KiB.")


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [names[:middle], names[middle:]] if middle else []


def _cause(error: str) -> str:
    """llguidance's message, less its place in a grammar that the client never saw."""
    if error.startswith("NoExtension"):
        return "no JSON satisfies it"
    cause = re.split(r"\n\s*\d+ \||<non-verbose/>", error)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())
    return cause if len(cause) < 500 else f"{cause[:250]} ... {cause[-250:]}"
