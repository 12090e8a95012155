"""Finds a request's stop strings in text that comes in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back any text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        """`include` says whether the stop string that is found is a part of the answer."""
        self.found = ""
        self.held = ""
        self._stops = stops
        self._include = include
        self._longest = max(map(len, stops), default=0)

    @property
    def is_holding(self) -> bool:
        return bool(self.held)

    def add(self, new: str, armed: bool) -> str:
        """Returns the text that is safe to send. A stop string counts only while `armed`."""
        if not self._stops:
            return new
        text = self.held + new
        if armed and (span := self._first_match(text)):
            start, end = span
            self.found = text[start:end]
            self.held = ""
            return text[: end if self._include else start]
        safe = self._safe_length(text)
        self.held = text[safe:]
        return text[:safe]

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The match that ends first wins, so it does not matter how tokens cut the text."""
        matches = []
        for stop in self._stops:
            # A match must end in the new text. One within the held text came while not armed.
            earliest = max(0, len(self.held) + 1 - len(stop))
            start = text.find(stop, earliest)
            if start >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return None
        end, start = min(matches)
        return start, end

    def _safe_length(self, text: str) -> int:
        """How much of the text comes before anything that may begin a stop string."""
        for start in range(max(0, len(text) + 1 - self._longest), len(text)):
            ending = text[start:]
            for stop in self._stops:
                if stop.startswith(ending):
                    return start
        return len(text)
