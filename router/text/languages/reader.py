"""What reading a regex and reading GBNF have in common: options between `|`, and groups of them."""

from abc import ABC, abstractmethod

from router.text.languages.expressions import Expression, either
from router.text.languages.scanner import Scanner


class ExpressionReader(ABC):
    def __init__(self, text: str) -> None:
        self._scanner = Scanner(text)

    @abstractmethod
    def _series(self) -> Expression:
        """Reads one option, up to the `|` or `)` that ends it."""

    def _alternatives(self) -> Expression:
        options = [self._series()]
        while self._scanner.take(r"\|"):
            options.append(self._series())
        return either(*options)

    def _rest_of_group(self) -> Expression:
        """Reads from after a group's `(` to after its `)`."""
        body = self._alternatives()
        if not self._scanner.take(r"\)"):
            raise self._scanner.error("a group is not closed")
        return body

    def _refuse_stray_bracket(self) -> None:
        if self._scanner.sees(r"\)"):
            raise self._scanner.error("a ) closes no group")
