"""Turns a request's constraint into its grammar, and into a check of what the grammar misses."""

import contextlib
import dataclasses
import threading
from functools import partial

from router.api.fair_threads import FairThreads
from router.errors import ApiError
from router.generation import AnswerCheck
from router.request import Constraint, Schema
from router.settings import Tenant
from router.text import answer_check
from router.text.grammar import GrammarWriter

_THREADS = 4  # A costly schema takes seconds, and must not hold up other tenants meanwhile.


@dataclasses.dataclass(frozen=True)
class Enforcement:
    grammar: str | None = None
    check: AnswerCheck | None = None


class Enforcer:
    def __init__(self, grammars: GrammarWriter) -> None:
        self._grammars = grammars
        # Each kind of work has threads of its own, so that it cannot starve tokenizing.
        self._grammar_threads = FairThreads("grammar", _THREADS, threads_per_tenant=1)
        self._check_threads = FairThreads("answer check", _THREADS, threads_per_tenant=1)

    async def enforce(
        self, constraint: Constraint, tenant: Tenant, abandoned: threading.Event
    ) -> Enforcement:
        write = partial(self._grammar, tenant=tenant, abandoned=abandoned)
        schema = constraint.answer
        if not (isinstance(schema, Schema) and schema.is_checked):
            return Enforcement(await write(constraint))
        # A strict grammar needs no check, so try that first. The lenient grammar is written only
        # after the strict one has failed, so if it is known, the strict one would fail again.
        if not self._grammars.known(constraint):
            strict = dataclasses.replace(constraint, answer=Schema(schema.definition, strict=True))
            with contextlib.suppress(ApiError):
                return Enforcement(await write(strict))
        check = partial(self._check, schema, constraint.answer_field, tenant)
        return Enforcement(await write(constraint), check)

    async def _grammar(
        self, constraint: Constraint, tenant: Tenant, abandoned: threading.Event
    ) -> str:
        if grammar := self._grammars.known(constraint):
            return grammar
        write = partial(self._grammars.write, constraint, abandoned)
        return await self._grammar_threads.run(tenant, write)

    async def _check(self, schema: Schema, field: str, tenant: Tenant, answer: str) -> None:
        check = partial(answer_check.violation, schema.definition, answer)
        if reason := await self._check_threads.run(tenant, check):
            message = (
                f"{field}: the answer is refused, since {reason}. No grammar can enforce all of "
                "this schema, so try again or simplify it."
            )
            raise ApiError(message, field)
