"""KV transfers into a worker: grant a peer the pages that a prompt lacks, and await their bytes.

A transfer holds its lease for as long as the peer may write, which can be long after the request
has ended. `transceiver/receiver.py` decides when that is.
"""

import itertools
import logging
from dataclasses import dataclass, field
from enum import Enum, auto

from transceiver.messages import Endpoint, Grant, Reopen
from transceiver.receiver import Outcome, Outcomes, Receiver, Verdict
from workers.kv.connectors.peer import PeerConnector
from workers.kv.manager import KVCacheManager, Lease
from workers.protocol import (
    PING_S,
    AbortTransfer,
    Peer,
    PeerGone,
    Post,
    Prefill,
    Request,
    Token,
    TransferStatus,
    WorkerInfo,
)

log = logging.getLogger(__name__)


class UnsafeCacheError(Exception):
    """Ends the worker. Its replacement has memory that no earlier peer can write to."""


class Ending(Enum):
    ARRIVED = auto()  # The blocks are filled.
    STOPPED = auto()  # The peer has let go of the pages without filling them.
    FAILED = auto()  # The blocks will not come. Later it is also STOPPED, once the pages are safe.


@dataclass(frozen=True, slots=True)
class Ended:
    transfer: str
    ending: Ending
    tokens: list[Token]  # the first of each sample, if the peer has sent them


Effects = list[Post | Reopen | Ended]


@dataclass(slots=True)
class _Receiving:
    request: Request
    sender: Peer
    lease: Lease
    pages: tuple[dict[int, int], ...]
    is_granted: bool = False
    is_wanted: bool = True
    tokens: list[Token] = field(default_factory=list)


class Inbound:
    """All the KV transfers into one worker, by name."""

    def __init__(self, cache: KVCacheManager, info: WorkerInfo) -> None:
        # A sender's heartbeats go out only at ticks, so the receiver allows for a few of those.
        self.receiver = Receiver(info.settings.transfer_timeout_s + 4 * PING_S)
        self.failures = 0
        self._cache = cache
        self._info = info
        self._numbers = itertools.count()
        self._transfers: dict[str, _Receiving] = {}

    def new_connector(self) -> PeerConnector:
        return PeerConnector(len(self._info.fingerprint.state))

    def open(self, request: Request, sender: Peer, lease: Lease, connector: PeerConnector) -> str:
        """For a lease that was reserved with this connector. Returns the transfer's name."""
        name = f"{self._info.peer.incarnation}/{next(self._numbers)}"
        self._cache.hold(lease)
        self._transfers[name] = _Receiving(request, sender, lease, connector.pages)
        return name

    def grant(self, endpoints: list[Endpoint], now: float) -> list[Post]:
        """Ask the peers of new transfers to begin. `endpoints` has this worker's, by DP rank."""
        posts = []
        for name, transfer in self._transfers.items():
            # A remote write waits for no local copy, so grant pages only once they are offloaded.
            if transfer.is_granted or self._cache.is_copying(transfer.lease):
                continue
            endpoint = endpoints[transfer.lease.store.dp_rank]
            grant = Grant(name, self._info.fingerprint, endpoint, transfer.pages)
            request = transfer.request
            if self._has_rules(transfer.sender, request):
                request = request.without_rules()
            posts.append(Post(transfer.sender, Prefill(request, grant, self._info.peer)))
            transfer.is_granted = True
            self.receiver.expect(name, transfer.sender.incarnation, now)
        return posts

    def receive(self, message: TransferStatus, now: float) -> Effects:
        if transfer := self._transfers.get(message.notice.transfer):
            transfer.tokens = message.tokens
        return self._settle(self.receiver.receive(message.notice, now))

    def abort(self, name: str) -> Effects:
        transfer = self._transfers[name]
        if not transfer.is_granted:
            return [self._close(name, Ending.STOPPED)]
        transfer.is_wanted = False
        self.receiver.abandon(name)
        return [self._ask_to_stop(name)]

    def tick(self, now: float) -> Effects:
        reminders = [self._ask_to_stop(name) for name in self.receiver.quarantined()]
        return [*reminders, *self._settle(self.receiver.tick(now))]

    def lose(self, peer: Peer, has_exited: bool) -> Effects:
        """End every transfer from this peer."""
        effects = self._settle(self.receiver.lose(peer.incarnation, has_exited))
        for name, transfer in list(self._transfers.items()):
            if transfer.sender == peer and not transfer.is_granted:
                effects += self.abort(name)
        return effects

    def reopen(self) -> Effects:
        """Replace this worker's agents."""
        return self._settle(self.receiver.reopen())

    def opened(self) -> Effects:
        """Every rank has a new agent."""
        return self._settle(self.receiver.opened())

    def check_cannot_write(self, gone: PeerGone) -> None:
        """A sender that only froze may wake, and finish a direct copy that nothing can revoke."""
        shares_a_machine = not gone.may_wake_on.isdisjoint(self._info.machines)
        is_on_fabric = bool(gone.may_wake_on) and self._info.settings.fabric_memory
        if (shares_a_machine or is_on_fabric) and self.receiver.has_granted(gone.peer.incarnation):
            raise UnsafeCacheError(
                "a context worker was lost during a KV transfer, and may yet write to this "
                "worker's KV cache, so this worker must be replaced too"
            )

    def _settle(self, outcomes: Outcomes) -> Effects:
        effects: Effects = []
        for outcome in outcomes:
            if isinstance(outcome, Reopen):
                effects.append(outcome)
            elif outcome.verdict is Verdict.FAILED:
                effects += self._fail(outcome)
            elif outcome.verdict is Verdict.ARRIVED:
                effects.append(self._close(outcome.transfer, Ending.ARRIVED))
            else:
                effects.append(self._close(outcome.transfer, Ending.STOPPED))
        return effects

    def _fail(self, outcome: Outcome) -> Effects:
        transfer = self._transfers[outcome.transfer]
        log.warning("request %s: transfer failed: %s", transfer.request.id, outcome.reason)
        self.failures += 1
        transfer.is_wanted = False
        return [self._ask_to_stop(outcome.transfer), Ended(outcome.transfer, Ending.FAILED, [])]

    def _close(self, name: str, ending: Ending) -> Ended:
        transfer = self._transfers.pop(name)
        self._cache.release(transfer.lease)
        return Ended(name, ending, transfer.tokens)

    def _has_rules(self, sender: Peer, request: Request) -> bool:
        """Whether the sender has these rules, from another prompt that it is prefilling for us."""
        return bool(request.sampling.rules.key) and any(
            each.sender == sender
            and each.is_granted
            and each.is_wanted
            and request.shares_rules_with(each.request)
            for each in self._transfers.values()
        )

    def _ask_to_stop(self, name: str) -> Post:
        return Post(self._transfers[name].sender, AbortTransfer(name, self._info.peer))
