"""Writes the grammar of a model's whole turn: any thinking, and then its answer or its calls."""

from collections.abc import Mapping

from router.conversation import Json
from router.request import Constraint, Pattern, Thinking
from router.text.argument_rules import arguments_rule
from router.text.formats import Format, Thoughts
from router.text.lark import ANY_TEXT, LarkRules, any_of
from router.text.parser import BLANK_LINE


class TurnGrammar:
    def __init__(
        self,
        *,
        form: Format,
        thoughts: Thoughts | None,
        special_tokens: Mapping[str, int],
        constraint: Constraint,
        answer_rule: str | None,
        schemas: Mapping[str, Json],
    ) -> None:
        """A function that has no entry in `schemas` may be called with any arguments."""
        self._form = form
        self._thoughts = thoughts
        self._rules = LarkRules(special_tokens)
        self._constraint = constraint
        self._answer_rule = answer_rule
        self._schemas = schemas
        self._allows_free_text = not (answer_rule or constraint.must_call)

    def write(self) -> str:
        start = self._rules.rule(" | ".join(self._answer_or_calls()))
        if self._thoughts and self._constraint.thinking is not Thinking.OVER:
            start = self._after_thinking(self._thoughts, start)
        return self._rules.grammar(start)

    def _answer_or_calls(self) -> list[str]:
        form = self._form
        rules = self._rules
        text_head = (
            any_of([rules.mark(head) for head in form.text_heads]) if form.text_heads else ""
        )
        options = []
        if not self._constraint.must_call:
            text = rules.rule(self._answer_rule or f"{ANY_TEXT}?")
            options.append(f"{text_head} {text}")
        if not self._constraint.functions:
            return options

        # With neither an opener nor a head for text, only a call's own head tells it from text.
        calls = self._calls(lazy=self._allows_free_text and not (form.opener or text_head))
        options.append(f"{self._start_of_calls()} {calls}")
        if self._allows_free_text and form.boundary:
            # A message of text may come first, and then the calls or more text.
            options.append(f"{text_head} {rules.until(form.boundary)} ({calls} | {options[0]})")
        return options

    def _start_of_calls(self) -> str:
        form = self._form
        rules = self._rules
        herald = f"{rules.mark(form.herald)}? " if form.herald in rules.special_tokens else ""
        may_follow_text = self._allows_free_text and form.opener
        return herald + (rules.until(form.opener) if may_follow_text else rules.mark(form.opener))

    def _calls(self, lazy: bool) -> str:
        form = self._form
        rules = self._rules
        options = []
        for name, function in self._constraint.functions.items():
            head = any_of([rules.mark(head, name, lazy) for head in form.heads])
            schema = self._schemas.get(name)
            arguments = arguments_rule(rules, form.arguments, schema, function.strict)
            options.append(f"{head} {arguments}")
        tail = any_of([rules.mark(tail) for tail in form.tails])
        call = rules.rule(f"{any_of(options)} {tail}")
        more_calls = ""
        if form.separator is not None and self._constraint.may_call_many:
            more_calls = f"({rules.mark(form.separator)} {call})*"
        # Some models end with a newline, which must not commit them to another call.
        closer = rules.mark(form.closer + "~")
        return rules.rule(f"{call} {more_calls} {closer}")

    def _after_thinking(self, thoughts: Thoughts, answer_or_calls: str) -> str:
        rules = self._rules
        gap = self._gap_after_thinking()
        once_open = f"{rules.until(thoughts.closer)} {gap} {answer_or_calls}"
        if self._allows_free_text:  # The turn may also end within its thinking.
            once_open += f" | {ANY_TEXT}?"
        if self._constraint.thinking is Thinking.OPEN:
            return once_open
        opener = thoughts.opener if self._form.boundary else f"~{thoughts.opener}"
        return f"{rules.mark(opener, lazy=True)} ({once_open}) | {answer_or_calls}"

    def _gap_after_thinking(self) -> str:
        if self._form.boundary:
            return ""
        if isinstance(self._constraint.answer, Pattern):
            # The answer's own white space counts, so it must be clear where the answer begins.
            return f"{self._rules.mark(BLANK_LINE, lazy=True)}?"
        return self._rules.mark("~")
