"""The messages between the router and the workers, and from one worker to another."""

import hashlib
import itertools
import struct
from array import array
from collections.abc import Iterable, Iterator
from enum import IntFlag, StrEnum, auto
from functools import cached_property

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from transceiver.messages import Fingerprint, Grant, Notice
from workers.settings import WorkerSettings
from workers.step_cost import StepCost

VERSION = 9
PING_S = 0.5
NO_TOKEN = -1  # stands in a token's place where none could be sampled


def root_key(fingerprint: Fingerprint, salt: bytes) -> bytes:
    """Where a request's chain of block keys starts: all but its tokens that decides their bytes.

    The fingerprint has the weights' version, the dtypes and the cache's format. The salt keeps one
    tenant from finding another's blocks. Files on disk are named by keys, so a change here makes
    every stored block a miss.
    """
    groups = []
    for group in fingerprint.state:
        parts = [(part.name, part.heads, part.head_bytes) for part in group.parts]
        groups.append((group.layers, parts, group.window, group.recurrent))
    facts = (
        fingerprint.weights,
        fingerprint.dtype,
        fingerprint.quantization,
        fingerprint.kv_cache_dtype,
        fingerprint.tokens_per_block,
        fingerprint.keys_by_token,
        fingerprint.batch_invariant,
        groups,
        salt,
    )
    return hashlib.blake2b(encode(facts), digest_size=16).digest()


def block_salt(salt: bytes, adapter: "Adapter | None") -> bytes:
    """The salt of a request's `root_key`. It names an adapter by its content, not by its name.

    With an adapter it is longer than any tenant's salt, so it equals none of the base model's.
    """
    return salt if adapter is None else encode((salt, adapter.digest))


def disk_folder_name(fingerprint: Fingerprint) -> str:
    """Of the folder that has these weights' blocks on disk."""
    return root_key(fingerprint, b"")[:8].hex()


def block_key(before: bytes, tokens: list[int], mark: bytes = b"") -> bytes:
    """A full block's key, from its tokens and the key of the block before it, or the root.

    `mark` is from `image_marks`. Placeholder tokens are alike for all images, so it tells which.
    """
    return hashlib.blake2b(before + array("I", tokens).tobytes() + mark, digest_size=16).digest()


def image_digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def image_key(fingerprint: Fingerprint, salt: bytes, image: "Image") -> bytes:
    """Names an image's features, in a worker's cache and in a report of what is cached."""
    return hashlib.blake2b(
        encode((fingerprint.vision, salt, image.digest)), digest_size=16
    ).digest()


def image_marks(fingerprint: Fingerprint, images: Iterable["Image"]) -> dict[int, bytes]:
    """For each block in which an image begins, by its place: which image that is, and where."""
    marks: dict[int, bytes] = {}
    for image in images:
        place = image.start // fingerprint.tokens_per_block
        marks[place] = marks.get(place, b"") + encode(
            (fingerprint.vision, image.digest, image.runs)
        )
    return marks


def snapshot_key(key: bytes) -> bytes:
    """Names the recurrent state at the end of a block, in a report of what is cached."""
    return key + b"+"


def reported_group(fingerprint: Fingerprint) -> int:
    """The group that best shows how much of a prompt is cached: full attention, if any."""
    kinds = [(group.recurrent, bool(group.window)) for group in fingerprint.state]
    return kinds.index(min(kinds))


def disk_name(key: bytes, group: int) -> bytes:
    """Names one group's block, or recurrent state, on disk."""
    return key + bytes([group])


def short_name(name: bytes) -> int:
    """A disk name in 64 bits, as routers keep it. Two may be equal, so it is only a hint."""
    return int.from_bytes(name[:7] + name[-1:])


def router_of(request: str) -> str:
    """A request's id ends with its router's name, a dot and a number."""
    return request.rpartition("/")[2].partition(".")[0]


class Role(StrEnum):
    CONTEXT = "context"
    GENERATION = "generation"
    ENCODE = "encode"


KV_ROLES = (Role.CONTEXT, Role.GENERATION)  # whose workers run the language model


class Tier(StrEnum):
    """Where a worker can find a KV block."""

    DEVICE = "device"
    HOST = "host"
    PEER = "peer"
    DISK = "disk"


class Held(IntFlag):
    """The memories of a worker that have a block. With neither, it is false."""

    ON_DEVICE = auto()
    IN_HOST = auto()


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    # The others are failures. They come with no token, and the whole request ends in an error.
    NOT_FINITE = "not finite"  # The logits were NaN or infinite.
    NO_TOKEN_LEFT = "no token left"  # The request's constraints together allow none.
    TOO_COMPLEX = "too complex"  # Its grammar could not be followed, or its masks took too long.
    NO_ADAPTER = "no adapter"  # Its worker could not read its adapter.
    FAULT = "fault"  # Our own code raised an error for it.

    @property
    def is_failure(self) -> bool:
        return self not in (Finish.STOP, Finish.LENGTH)


class TokenRules(Struct, frozen=True, omit_defaults=True):
    """The part of sampling that names tokens or texts. It can take megabytes.

    All of a request's prompts share one. If it has a key, a worker holds one copy of it, and a
    message to a worker that has that copy carries only the key.
    """

    stop_tokens: frozenset[int] = frozenset()
    eos_tokens: frozenset[int] = frozenset()  # those of `stop_tokens` that are the model's own
    logit_bias: dict[int, float] = {}
    grammar: str | None = None  # in llguidance's format; the output must follow it
    allowed_tokens: list[int] = []  # none allows all
    bad_words: list[bytes] = []
    key: bytes = b""  # Rules that mask tokens must have one.
    is_omitted: bool = False  # Only the key is here.

    @property
    def is_masked(self) -> bool:
        return bool(self.grammar or self.allowed_tokens or self.bad_words)

    def keyed(self, salt: bytes = b"") -> "TokenRules":
        """With a hash of the rules as their key. Those that name only EOS are too small for one."""
        if not (self.is_masked or self.logit_bias or self.stop_tokens - self.eos_tokens):
            return self
        return replace(self, key=hashlib.blake2b(encode((salt, self)), digest_size=16).digest())


class Sampling(Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: bool = False
    rules: TokenRules = TokenRules()

    @property
    def is_penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Standing(Struct, frozen=True, array_like=True, order=True):
    """Where a request goes in a worker's queues: lowest first. The router's `Shares` sets it."""

    due_us: int = 0  # the deadline for its turn, as a Unix time, so that all routers' compare
    priority: int = 0  # the client's
    place: int = 0  # in its router's order of arrival
    # Its tenant holds much less of its share than another does. Its prompt then gets a context
    # worker without streams, and that worker keeps its steps short for the tenant's next prompt.
    is_light: bool = False


class Image(Struct, frozen=True):
    """An image in a prompt. The prompt's tokens have a placeholder for each row of its features."""

    digest: bytes  # the `image_digest` of its file
    width: int  # in pixels, once it is upright
    height: int
    runs: tuple[tuple[int, int], ...]  # of placeholders: each run's first position, and its length
    data: bytes = b""  # The file, as the client sent it. It stays in the router until it is wanted.
    encoder: "Peer | None" = None  # the encode worker to ask for its features

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return sum(self.runs[-1])

    @property
    def tokens(self) -> int:
        return sum(count for _, count in self.runs)


class Adapter(Struct, frozen=True):
    """A LoRA adapter. A worker reads its files when a request first names it."""

    name: str  # that clients call it
    digest: str  # of its files. Workers know it by this alone.
    source: str  # a folder's absolute path, or a hub name
    copy: str = ""  # a folder on the supervisor's machine, with the files as they were loaded


class Request(Struct, frozen=True):
    """A prompt and the tokens generated after it so far. Nothing else is needed to go on."""

    id: str
    tokens: list[int]
    prompt_tokens: int
    sampling: Sampling
    samples: tuple[int, ...] = (0,)
    standing: Standing = Standing()  # A request that is submitted again keeps it.
    salt: bytes = b""  # Only requests with the same salt share KV blocks.
    images: tuple[Image, ...] = ()  # in the prompt's order
    adapter: Adapter | None = None

    def with_rules(self, rules: TokenRules) -> "Request":
        return replace(self, sampling=replace(self.sampling, rules=rules))

    def without_rules(self) -> "Request":
        """For a worker that has them already."""
        return self.with_rules(TokenRules(key=self.sampling.rules.key, is_omitted=True))

    def shares_rules_with(self, other: "Request") -> bool:
        key = self.sampling.rules.key
        return bool(key) and key == other.sampling.rules.key


class Peer(Struct, frozen=True):
    """One incarnation of a worker. Its replacement is another, even at the same address."""

    incarnation: str
    address: str
    max_seq_len: int


class Holder(Struct, frozen=True):
    """A peer that has a prompt's blocks before `end`, from where the earlier holders' end."""

    peer: Peer
    end: int


class Sharing(Struct, frozen=True, omit_defaults=True):
    """What the router knows of a prompt's blocks in other workers."""

    holders: tuple[Holder, ...] = ()  # from which its prefiller may fetch, in order
    # After a split, both workers have the prompt's blocks. One of them may treat those as spare.
    is_spare_on_prefiller: bool = False
    is_spare_on_decoder: bool = False


class RankContact(Struct, frozen=True):
    """What the ranks of one worker know of each other."""

    host: str
    pid: int
    address: str
    rendezvous: str
    machine: str  # its kernel's boot id, which the containers on one machine share


class WorkerInfo(Struct, frozen=True):
    peer: Peer
    fingerprint: Fingerprint
    pids: tuple[int, ...]
    settings: WorkerSettings
    machines: frozenset[str] = frozenset()  # of its ranks


class Logprobs(Struct, frozen=True, array_like=True):
    """A token's log-probability, and the likeliest tokens in its place with theirs."""

    logprob: float
    top: list[tuple[int, float]]


def unpack_logprobs(packed: bytes, count: int) -> Iterator[Logprobs]:
    """Prompt logprobs travel packed, since as objects they would take twenty times the memory.

    Each is a float32 log-probability, then the alternatives' int32 ids, then their float32s.
    """
    top = len(packed) // count // 8 if count else 0
    for row in struct.iter_unpack(f"<f{top}i{top}f", packed):
        yield Logprobs(row[0], list(zip(row[1 : 1 + top], row[1 + top :], strict=True)))


class Token(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    request: str
    sample: int
    position: int  # counted from the end of the prompt
    token: int
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    cached_tokens: int = 0
    prompt_logprobs: bytes | None = None  # packed, of every prompt token but the first
    prefill_s: float = 0.0  # on the first token: since its prompt was admitted
    draft: int = NO_TOKEN  # on a prefiller's first token: its drafter's guess at the second
    # Of `cached_tokens`, those that came from other tiers than the device.
    loaded_tokens: dict[Tier, int] | None = None

    @property
    def hits(self) -> dict[Tier, int]:
        """`cached_tokens`, by the tier that had them."""
        hits = dict.fromkeys(Tier, 0) | (self.loaded_tokens or {})
        hits[Tier.DEVICE] = self.cached_tokens - sum(hits.values())
        return hits


class StreamTokens(Struct, frozen=True, array_like=True):
    """One step's tokens that neither begin nor end an answer, as a list for each of their fields.

    A `Token` for each stream would take a tenth of the host's time for a step of a large batch.
    """

    requests: list[str]
    samples: list[int]
    positions: list[int]
    tokens: list[int]
    logprobs: list[Logprobs | None]  # It is empty if no stream asks for any.

    def each(self) -> Iterator[Token]:
        fields = self.requests, self.samples, self.positions, self.tokens
        if not self.logprobs:
            return map(Token, *fields)
        no_finish = itertools.repeat(None)
        return map(Token, *fields, no_finish, self.logprobs)


class Retry(Struct, frozen=True):
    """The worker has dropped these samples, and the router should submit them again."""

    request: str
    samples: tuple[int, ...]
    lost_peer: str | None = None  # the incarnation whose death or silence made it do so


class Status(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    blocks_total: int = 0
    blocks_in_use: int = 0
    free_tokens: int = 0  # the longest sequence that it has memory for now
    slots_in_use: int = 0
    transfers_in_flight: int = 0
    transfers_failed: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    tokens_computed: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    expert_moves: int = 0  # how many experts balancing has copied
    # As measured lately. Zero until the worker has done such work.
    decode_step_s: float = 0.0
    prefill_token_s: float = 0.0
    itl_goal_s: float = 0.0
    step_cost: StepCost = StepCost()
    running_tokens: int = 0  # the sum of the running sequences' lengths
    host_blocks: int = 0  # that its host tier can hold
    # What loading a token has taken lately. Zero unless a few loads have been slow.
    peer_token_s: float = 0.0
    disk_token_s: float = 0.0
    disk_id: str = ""  # Workers with the same id read the same blocks from disk.
    disk_saves_pending: int = 0  # blocks that it has yet to write, or to find there
    disk_bytes_read: int = 0
    disk_bytes_written: int = 0
    disk_errors: int = 0
    images_encoded: int = 0
    encode_token_s: float = 0.0  # what encoding has lately taken, for each placeholder token
    adapters: tuple[str, ...] = ()  # the digests of those that are on its device
    free_adapter_slots: int = 0  # that no running sequence uses


class Load(Struct, frozen=True, array_like=True):
    streams: int = 0  # the samples that a worker is to decode
    grants: int = 0  # its prompts that another worker has yet to prefill
    prefill_tokens: int = 0  # that it has yet to prefill, for itself or for others
    prompts: int = 0  # those of its streams that wait for a prefill, here or elsewhere
    length_tokens: int = 0  # the sum of its streams' lengths, which each decode step reads


class BlockText(Struct, frozen=True, array_like=True):
    """What a block's key stands for. Only the publisher of KV events is told."""

    key: bytes
    parent: bytes | None
    tokens: list[int]
    adapter: str | None = None  # its name


class DiskListing(Struct, frozen=True):
    """A part of what is on disk."""

    # By a name's first byte: the `short_name`s, sorted, as little-endian integers of 8 bytes.
    shards: dict[int, bytes]


class WantedImage(Struct, frozen=True, array_like=True):
    """A worker needs this file of a request, and its router answers with an `ImageFile`."""

    request: str
    digest: bytes


class Task(StrEnum):
    """What the supervisor can order. A worker begins each, but for `OPEN`, only once it is idle."""

    SETTLE = auto()  # nothing more
    STAGE = auto()  # Load new weights beside the old.
    COMMIT = auto()  # Use the staged weights.
    DISCARD = auto()  # Drop them.
    SLEEP = auto()
    SLEEP_WITHOUT_WEIGHTS = auto()  # A commit must come before the wake.
    WAKE = auto()
    OPEN = auto()  # Take requests again. Any other task stops that.


class Order(Struct, frozen=True, tag=True):
    """From the supervisor, during a pause. It gives the next only when all have answered."""

    task: Task
    address: str  # for the `Answer`
    folder: str = ""  # of the weights to stage, if they are not the present ones


class Answer(Struct, frozen=True, tag=True):
    """To an `Order`, from a rank or a worker. The versions are those of any staged weights."""

    error: str | None = None
    weights: str = ""
    vision: str = ""


class Report(Struct, frozen=True, omit_defaults=True, dict=True):
    """From a worker to a router: what one turn of its loop has to say to that one."""

    incarnation: str
    status: Status | None  # None if it has been told lately, and only counters have changed
    single_tokens: list[Token]
    retries: list[Retry]
    pong: bool = False  # every rank has answered a ping, and no step is stuck
    cached: dict[bytes, int] = {}  # the block keys that came, went or moved, each with its `Held`
    unreached: list[str] = []  # the silent senders for which it has pages in quarantine
    prefilling: list[str] = []  # the requests whose prefill has just begun
    others: Load | None = None  # what other routers have asked of it, if that has changed
    is_snapshot: bool = False  # `cached` is all that it has
    requeued: list[str] = []  # the requests whose KV cache has just arrived, and that must wait
    # Each comes with the number of `single_tokens` that go before it.
    stream_tokens: list[tuple[int, StreamTokens]] = []
    on_disk: dict[bytes, bool] = {}  # the disk names that it has stored (true) or evicted
    disk_listings: list[DiskListing] = []  # in answer to `ListDisk`
    block_texts: list[BlockText] = []  # of new blocks in `cached`
    resets: dict[str, bool] = {}  # each `ResetCache` that has ended, and whether it did so well
    wanted_images: list[WantedImage] = []
    answer: Answer | None = None
    adapter_checks: dict[str, str] = {}  # by a `CheckAdapter`'s id: why it is refused, or nothing

    @cached_property
    def tokens(self) -> list[Token]:
        """All of them, in order."""
        tokens = self.single_tokens.copy()
        for place, some in reversed(self.stream_tokens):
            tokens[place:place] = some.each()
        return tokens


class Submit(Struct, frozen=True, tag=True):
    """From the router: generate this. If a `prefiller` is named, that worker does the prefill."""

    request: Request
    prefiller: Peer | None = None
    sharing: Sharing = Sharing()
    # If it is part of a burst, its stream may wait up to this long from now for the others'.
    burst_s: float = 0.0


class Cancel(Struct, frozen=True, tag=True):
    request: str
    samples: tuple[int, ...]


class ImageFile(Struct, frozen=True, tag=True):
    digest: bytes
    data: bytes


class Ping(Struct, frozen=True, tag=True):
    """From each router, before any request and then every `PING_S`. It says where to report."""

    router: str
    address: str
    dispatches: bool = True  # The supervisor only watches.
    publishes: bool = False  # whether it publishes KV events
    is_server_idle: bool = False  # Only the supervisor says so.


class ListDisk(Struct, frozen=True, tag=True):
    """From a router: tell it all that is on disk."""

    router: str


class ResetCache(Struct, frozen=True, tag=True):
    """From a router: forget every cached block, in every tier."""

    name: str


class SaveCache(Struct, frozen=True, tag=True):
    """From the supervisor, to a worker that is leaving: put every cached block on disk."""


class CheckAdapter(Struct, frozen=True, tag=True):
    """From the supervisor: read this adapter, and say whether it can be served."""

    id: str  # It ends as a request's does.
    adapter: Adapter


class RouterGone(Struct, frozen=True, tag=True):
    router: str


class PeerSilent(Struct, frozen=True, tag=True):
    """From the router: wait for this peer no longer. It may yet wake up and send KV blocks."""

    peer: Peer


class PeerGone(Struct, frozen=True, tag=True):
    """From the supervisor, once the peer's processes have exited, or Ray has lost their node."""

    peer: Peer
    may_wake_on: frozenset[str] = frozenset()  # its machines, unless it was seen to exit


class Prefill(Struct, frozen=True, tag=True):
    """From a decoder: prefill this prompt, and send its KV cache to the granted pages."""

    request: Request
    grant: Grant
    receiver: Peer
    sharing: Sharing = Sharing()


class Fetch(Struct, frozen=True, tag=True):
    """From any worker: send those of these blocks that are cached, and compute none."""

    keys: tuple[dict[int, bytes], ...]  # of the granted pages: for each group, by place
    grant: Grant
    receiver: Peer


class Encode(Struct, frozen=True, tag=True):
    """To an encode worker: write the features of this file to the granted slots."""

    key: bytes  # the `image_key`
    data: bytes
    grant: Grant
    receiver: Peer


class FeatureStatus(Struct, frozen=True, tag=True):
    """From an encode worker."""

    notice: Notice


class AbortTransfer(Struct, frozen=True, tag=True):
    """From its receiver: stop this transfer. Repeated until its last notice comes."""

    transfer: str
    receiver: Peer


class TransferStatus(Struct, frozen=True, tag=True):
    """From a prefiller. A KV transfer's last notice brings the first token of each sample."""

    notice: Notice
    tokens: list[Token]
    filled: list[list[int]] = []  # In answer to `Fetch`: for each group, the places that were sent.


_FromRouter = Submit | Cancel | Ping | RouterGone | PeerSilent | PeerGone | ListDisk | ResetCache
_FromPeer = Prefill | Fetch | AbortTransfer | TransferStatus
_OfImages = ImageFile | Encode | FeatureStatus
ToWorker = _FromRouter | _FromPeer | _OfImages | CheckAdapter | SaveCache | Order


class Post(Struct, frozen=True):
    """An addressed message. Code that does no I/O returns these, for its caller to send."""

    peer: Peer
    message: ToWorker


encode = msgspec.msgpack.Encoder().encode
decode_report = msgspec.msgpack.Decoder(Report).decode
