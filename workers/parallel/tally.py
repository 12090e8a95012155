"""Every rank reports each piece of work. The engine acts when the last of them has."""

from typing import TypeVar

from msgspec import Struct

from transceiver.messages import Endpoint, Opened, Written
from workers.cache.copies import Copied
from workers.engine.steps import Compiled

_Report = TypeVar("_Report")


class Pong(Struct, frozen=True, tag=True):
    number: int


class Tally:
    def __init__(self, ranks: int, lanes: int) -> None:
        self.endpoints: list[Endpoint] = []  # for each lane
        self._ranks, self._lanes = ranks, lanes
        self._writes: dict[int, list[Written]] = {}
        self._copies: dict[int, list[Copied]] = {}
        self._compiles: dict[int, list[Compiled]] = {}
        self._openings: dict[int, list[Opened]] = {}
        self._pongs: dict[int, list[Pong]] = {}

    def written(self, event: Written) -> Written | None:
        parts = self._collect(self._writes, event.number, event)
        if not parts:
            return None
        sent, error = sum(part.sent_bytes for part in parts), max(part.error for part in parts)
        return Written(event.number, event.transfer, sent, error)

    def copied(self, event: Copied) -> bool:
        return bool(self._collect(self._copies, event.number, event))

    def compiled(self, event: Compiled) -> bool:
        return bool(self._collect(self._compiles, event.number, event))

    def ponged(self, event: Pong) -> bool:
        return bool(self._collect(self._pongs, event.number, event))

    def opened(self, event: Opened) -> bool:
        if parts := self._collect(self._openings, 0, event):
            lanes = range(self._lanes)
            self.endpoints = [tuple(p.port for p in parts if p.lane == lane) for lane in lanes]
        return bool(parts)

    def _collect(self, heard: dict[int, list[_Report]], key: int, event: _Report) -> list[_Report]:
        heard.setdefault(key, []).append(event)
        return heard.pop(key) if len(heard[key]) == self._ranks else []
