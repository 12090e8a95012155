"""Holds the compiled rules and the masked rows of the rank that samples."""

from workers.protocol import Finish
from workers.runner.faults import log_fault
from workers.runner.masks import (
    CompiledRules,
    Mask,
    MaskedOutput,
    RulesCompiler,
    Unsatisfiable,
    allows,
)
from workers.steps import Compile, NewRow
from workers.vocabulary import Vocabulary


class Masker:
    """One thread may `compile` and `release` while another asks for masks."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._compiler = RulesCompiler(vocabulary, width)
        self._compiled: dict[bytes, CompiledRules] = {}  # by key
        self._outputs: dict[int, MaskedOutput] = {}  # by row of the batch

    def compile(self, command: Compile) -> None:
        """If this fails, each request with these rules fails as its row starts."""
        try:
            rules = self._compiler.compile(command.rules, command.salt)
            self._compiled[command.rules.key] = rules
        except BaseException as error:  # A panic in llguidance is no `Exception`.
            log_fault("compiling a request's rules", error)

    def release(self, key: bytes) -> None:
        self._compiled.pop(key, None)

    def start(self, new: NewRow) -> None:
        rules = self._compiled[new.mask_key]
        output = new.history[new.prompt_tokens :]
        self._outputs[new.row] = MaskedOutput(rules, new.sampling.min_tokens, output)

    def masks(
        self, row: int, news: list[int], draft: list[int]
    ) -> tuple[list[Mask], Finish | None]:
        """A mask after the row's new tokens, and then one after each drafted token.

        They end at a drafted token that is not allowed, since it cannot be accepted. They also end
        where the request cannot go on, and then the reason comes with them.
        """
        output = self._outputs[row]
        output.extend(news)
        masks: list[Mask] = []
        try:
            masks.append(output.mask())
            drafted = output.fork() if draft else output
            for token in draft:
                if not allows(masks[-1], token):
                    break
                drafted.extend([token])
                masks.append(drafted.mask())
        except Unsatisfiable as error:
            return masks, error.finish
        return masks, None
