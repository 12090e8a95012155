"""Collects what one turn of the engine has to say to its ranks, to peers and to routers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from transceiver.messages import Reopen, Unmap, Write
from workers.adapters.commands import AdapterCommand
from workers.experts.commands import ExpertCommand
from workers.images.commands import ImageWork
from workers.kv.copies import Copy
from workers.kv.disk.commands import DiskCommand
from workers.kv.disk.writer import StoreNews
from workers.kv.prefault import Prefault
from workers.parallel.acks import Tick
from workers.protocol import (
    DiskListing,
    Order,
    Post,
    Retry,
    StreamTokens,
    Token,
    WantedImage,
    router_of,
)
from workers.steps import Compile, Forward, Release, Sample

_ForExecutor = (
    Forward | Sample | Copy | Prefault | Compile | Release | ExpertCommand | AdapterCommand
)
_ForEveryRank = _ForExecutor | Write | Reopen | Unmap | Tick | DiskCommand
Work = _ForEveryRank | ImageWork | Order
Command = Work | Post | Retry | Token


@dataclass(slots=True)
class News:
    """Of one router's requests. The fields are as in `Report`."""

    single_tokens: list[Token] = field(default_factory=list)
    stream_tokens: list[tuple[int, StreamTokens]] = field(default_factory=list)
    retries: list[Retry] = field(default_factory=list)
    prefilling: list[str] = field(default_factory=list)
    requeued: list[str] = field(default_factory=list)
    disk_listings: list[DiskListing] = field(default_factory=list)
    wanted_images: list[WantedImage] = field(default_factory=list)
    adapter_checks: dict[str, str] = field(default_factory=dict)

    @property
    def is_midway(self) -> bool:
        """Whether it has tokens, and none of them begins or ends an answer."""
        has_tokens = bool(self.single_tokens or self.stream_tokens)
        return has_tokens and all(each.position and not each.finish for each in self.single_tokens)


class Outbox:
    def __init__(self) -> None:
        self.work: list[Work] = []  # for every rank, in order
        self.posts: list[Post] = []  # for other workers
        self.news: dict[str, News] = defaultdict(News)  # by router
        self.store_news = StoreNews({}, {})
        self.gone: list[str] = []  # addresses that nothing is sent to any more
        self.has_pong = False  # Every rank has answered a tick, and no step is stuck.

    def news_of(self, request_id: str) -> News:
        return self.news[router_of(request_id)]

    def send(self, commands: Iterable[Command]) -> None:
        for command in commands:
            match command:
                case Token():
                    self.news_of(command.request).single_tokens.append(command)
                case Retry():
                    self.news_of(command.request).retries.append(command)
                case Post():
                    self.posts.append(command)
                case _:
                    self.work.append(command)

    def send_stream_tokens(self, by_router: dict[str, StreamTokens]) -> None:
        for router, tokens in by_router.items():
            news = self.news[router]
            news.stream_tokens.append((len(news.single_tokens), tokens))
