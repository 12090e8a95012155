"""An answer as a list of blocks, which is how the Responses and Messages APIs both see it."""

import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from router import events
from router.errors import ApiError
from router.generation import Generation
from router.request import Json


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of a call's function
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply:
    """An API says what stream events each step of the answer amounts to, and what it is whole."""

    def __init__(self, generation: Generation) -> None:
        self.generation, self.blocks = generation, list[Block]()
        self.finished: events.Finished | None = None

    def begin(self) -> list[Json]:
        raise NotImplementedError

    def open(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def grow(self, block: Block, text: str) -> list[Json]:
        raise NotImplementedError

    def close(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def end(self) -> tuple[Json, list[Json]]:
        """The whole reply, and the last events."""
        raise NotImplementedError

    async def keep(self, reply: Json) -> None:
        """Whatever must be done with the whole reply before its client is told of it."""

    def fail(self, error: ApiError) -> list[Json]:
        raise NotImplementedError

    async def whole(self) -> bytes:
        async for _ in self._follow():
            pass
        reply, _ = self.end()
        await self.keep(reply)
        return msgspec.json.encode(reply)

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            with self.generation:
                unsent = self.begin()
                async for some in self._follow():
                    yield self._encode(unsent + some)
                    unsent = []
            reply, last_events = self.end()
            await self.keep(reply)
            yield self._encode(last_events)
        except ApiError as error:
            yield self._encode(unsent + self.fail(error))

    async def _follow(self) -> AsyncIterator[list[Json]]:
        with (generation := self.generation):
            while generation.unfinished:
                await generation.more()
                added = (event for _, some in generation.take() for event in some)
                yield [each for event in added for each in self._add(event)]

    def _add(self, event: events.Event) -> Iterator[Json]:
        match event:
            case events.Text(text) | events.Reasoning(text) if text:
                kind = Kind.TEXT if isinstance(event, events.Text) else Kind.REASONING
                if not self.blocks or self.blocks[-1].kind is not kind:
                    yield from self._start(kind)
                yield from self._append(text)
            case events.ToolCallStart(_, name):
                yield from self._start(Kind.CALL, name)
            case events.ToolCallArguments(_, text):
                yield from self._append(text)
            case events.Finished():
                self.finished = event
                yield from self.close(self.blocks[-1]) if self.blocks else ()

    def _start(self, kind: Kind, name: str = "") -> Iterator[Json]:
        yield from self.close(self.blocks[-1]) if self.blocks else ()
        self.blocks.append(Block(kind, len(self.blocks), name))
        yield from self.open(self.blocks[-1])

    def _append(self, text: str) -> list[Json]:
        self.blocks[-1].pieces.append(text)
        return self.grow(self.blocks[-1], text)

    def _encode(self, some: list[Json]) -> bytes:
        encode = msgspec.json.encode
        return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in some)
