"""The one engine loop. Events and the time go in, commands come out, and nothing blocks.

A role is only what a worker is asked to do: the same loop prefills for peers, decodes
what peers have prefilled, and does both itself.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from transceiver.layout import Layout
from transceiver.messages import Fingerprint, Notice, Opened, Unmap, Written
from transceiver.sender import Sender
from workers import protocol
from workers.adapters.commands import AdapterRead
from workers.engine.adapter_reads import AdapterReads
from workers.engine.images import ImageNews, ImageSources
from workers.engine.intake import Intake
from workers.engine.kv_receiver import KVReceiver
from workers.engine.kv_sender import KVSender
from workers.engine.kv_store import KVStore
from workers.engine.lender import Lender
from workers.engine.outbox import Outbox
from workers.engine.outbox import Work as Work
from workers.engine.routers import Routers
from workers.experts.balancer import Balancer
from workers.experts.commands import ExpertCounts
from workers.images.cache import NO_IMAGES, FeaturePool
from workers.images.commands import ImageEvent, SliceEnded
from workers.kv.copies import Copied
from workers.kv.disk.commands import DiskEvent
from workers.kv.inbound import Inbound
from workers.kv.manager import KVCacheManager
from workers.kv.prefault import Prefaulter
from workers.kv.sizing import Sizes
from workers.parallel.acks import Pong, RankAcks, Tick
from workers.protocol import Post, Report, Status, Tier, WorkerInfo
from workers.scheduler.cost import CostModel
from workers.scheduler.scheduler import Scheduler
from workers.settings import TransferMode
from workers.spec_decode.speculator import Speculator
from workers.steps import BandsComputed, Compiled, Sampled, SampledShare

_FromExecutor = Sampled | SampledShare | BandsComputed | Copied | Compiled | ExpertCounts
_FromEveryRank = _FromExecutor | Written | Opened | Pong | DiskEvent | AdapterRead
RankEvent = _FromEveryRank | ImageEvent | protocol.Answer
Event = protocol.ToWorker | RankEvent | Tick

# A large model can take minutes over a step on a CPU. After this long, it has hung.
_LONGEST_STEP_S = 600


@dataclass(frozen=True, slots=True)
class Turn:
    work: list[Work]  # for every rank, in order
    posts: list[Post]  # for other workers
    reports: list[tuple[str, Report]]  # each with its router's address
    gone: list[str]  # addresses that nothing is sent to any more


class Engine:
    def __init__(
        self,
        info: WorkerInfo,
        layout: Layout,
        sizes: Sizes,
        vocabulary: int = 2**31,
        costs: CostModel | None = None,
        pool: FeaturePool = NO_IMAGES,
    ) -> None:
        """`vocabulary` is the model's number of tokens. A simulated model takes any token."""
        settings = info.settings
        self.info = info
        self.cache = KVCacheManager(layout, sizes, settings, info.fingerprint)
        scheduler_class = Speculator if settings.speculation else Scheduler
        self.scheduler = scheduler_class(self.cache, settings, costs, pool)
        self._in_flight = self.scheduler.requests.in_flight
        self._most_in_flight = settings.pipeline_parallel + settings.overlap
        self._step_began_s = 0.0  # when the oldest step in flight got the device

        self._overlaps_transfers = settings.transfer_mode is TransferMode.ASYNC
        self._sender = Sender(layout, self._overlaps_transfers, settings.transfer_timeout_s)
        self._kv_sender = KVSender(self._sender, self.scheduler, self.cache)
        self._inbound = Inbound(self.cache, info)
        self.receiver = self._inbound.receiver
        self._unreached: list[str] = []
        self._acks = RankAcks(settings.ranks, settings.dp_size)
        self._balancer = Balancer(settings)
        self._prefaulter = Prefaulter(layout, self.cache.stores, settings)

        self._lender = Lender(self._sender, self.cache)
        costs = self.scheduler.costs
        self._store = KVStore(self.cache, layout, sizes, costs, self._inbound, self._acks)
        loader = self._store.loader
        self.scheduler.admission.loader = loader
        self._kv_receiver = KVReceiver(self._inbound, self.scheduler, loader)

        self._intake = Intake(
            self.scheduler,
            self._kv_sender,
            self._kv_receiver,
            loader,
            info.peer.max_seq_len,
            vocabulary,
        )
        self._images = ImageSources(self.scheduler.images, info, self._intake.fail)
        self._encoders = self._images.remote
        self._adapter_reads = AdapterReads(self.scheduler.adapters, self._intake)
        self._routers = Routers(info.peer.incarnation, self.scheduler, self.cache)

    def turn(self, events: list[Event], now: float) -> Turn:
        outbox = Outbox()
        for event in events:
            self._handle(event, outbox, now)
        self._kv_receiver.resume_burst(now)
        self._images.before_steps(outbox, now)
        self._launch_steps(outbox, now)
        self._images.after_steps(outbox, not self._in_flight, now)
        outbox.send(self._kv_receiver.grant(self._acks.endpoints, now))
        if self._lender:
            outbox.send(self._lender.send(now))
        self._store.drive_disk(outbox, now)
        outbox.send(self.cache.copies.flush())
        outbox.send(self.scheduler.adapters.flush())
        for request_id in self._kv_receiver.take_requeued():
            outbox.news_of(request_id).requeued.append(request_id)
        if outbox.has_pong or self._unreached:
            self._unreached = self.receiver.unreached(now) + self._encoders.receiver.unreached(now)
        reports = self._routers.report(self.status(), outbox, self._unreached, now)
        return Turn(outbox.work, outbox.posts, reports, outbox.gone)

    def status(self) -> Status:
        scheduler = self.scheduler
        store = self._store
        blocks_total, blocks_in_use = self.cache.count(recurrent=False)
        _, slots_in_use = self.cache.count(recurrent=True)
        draft_tokens, accepted_tokens = scheduler.draft_counts
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            blocks_total=blocks_total,
            blocks_in_use=blocks_in_use,
            free_tokens=self.cache.free_tokens(),
            slots_in_use=slots_in_use,
            transfers_in_flight=self.transfers_in_flight,
            transfers_failed=self._inbound.failures + self._encoders.failures,
            bytes_sent=self._sender.sent_bytes,
            bytes_received=self.receiver.received_bytes + self._encoders.receiver.received_bytes,
            tokens_computed=scheduler.tokens_computed,
            preemptions=scheduler.blocks.preemptions,
            draft_tokens=draft_tokens,
            accepted_tokens=accepted_tokens,
            expert_moves=self._balancer.moves,
            decode_step_s=scheduler.costs.decode_step_s,
            prefill_token_s=scheduler.costs.prefill_token_s,
            itl_goal_s=scheduler.costs.itl_goal_s,
            step_cost=scheduler.costs.cost,
            running_tokens=scheduler.table.known_tokens,
            host_blocks=self.cache.host_blocks,
            peer_token_s=store.loader.times[Tier.PEER].token_s,
            disk_token_s=store.loader.times[Tier.DISK].token_s,
            disk_id=store.disk_id,
            disk_saves_pending=store.writer.pending_blocks,
            disk_bytes_read=store.reader.read_bytes,
            disk_bytes_written=store.writer.written_bytes,
            disk_errors=store.reader.failures + store.writer.failures,
            images_encoded=scheduler.images.encoder.images_encoded,
            encode_token_s=scheduler.images.encoder.token_s,
            adapters=scheduler.adapters.in_slots,
            free_adapter_slots=scheduler.adapters.free_slots,
        )

    @property
    def transfers_in_flight(self) -> int:
        kv_transfers = len(self._kv_sender) + len(self._lender) + len(self._inbound)
        return kv_transfers + len(self._encoders)

    @property
    def is_idle(self) -> bool:
        """Whether nothing uses the weights or the KV cache, or is waiting to."""
        status = self.status()
        has_requests = status.running or status.waiting or status.transfers_in_flight
        holds_pages = status.blocks_in_use or status.slots_in_use or self.cache.copies.is_busy
        is_computing = self._in_flight or self.scheduler.images.encoder
        return not (has_requests or holds_pages or is_computing)

    def forget_cached(self) -> None:
        """Forget the blocks and images' features that are in memory."""
        self._prefaulter.is_due = False  # The cache's memory may be about to be given back.
        self.cache.forget_all()
        self.scheduler.images.features.forget_all()

    def take_weights(self, fingerprint: Fingerprint) -> None:
        """The ranks have new weights, with every expert back in its first place."""
        self.info = replace(self.info, fingerprint=fingerprint)
        self.cache.fingerprint = fingerprint
        self._encoders.fingerprint = fingerprint
        self._balancer.forget_placements()

    def _launch_steps(self, outbox: Outbox, now: float) -> None:
        if not self._overlaps_transfers and self._inbound.is_prefill_landing:
            return
        scheduler = self.scheduler
        expects_stream = bool(self._kv_receiver) or scheduler.waiting.has_split_requests
        while len(self._in_flight) < self._most_in_flight and not scheduler.must_wait:
            step = scheduler.schedule(expects_stream, now)
            outbox.send(self.cache.copies.flush())
            outbox.send(scheduler.adapters.flush())
            if step is None:
                return
            if step is self._in_flight[0]:
                self._begin_oldest_step(outbox, now)
            for request_id in step.prefilling:
                outbox.news_of(request_id).prefilling.append(request_id)
            self._kv_sender.watch(step)
            self._prefaulter.is_due = True
            outbox.work += self._balancer.before_step()
            outbox.work.append(step.forward)
            # Penalties and grammars need the tokens that fed the step, so it may be sampled later.
            if not step.has_pending_tokens:
                outbox.work.append(scheduler.sample(step))

    def _finish_step(self, result: Sampled, outbox: Outbox, now: float) -> None:
        output = self.scheduler.settle(result, now - self._step_began_s, now)
        outbox.send(output.tokens)
        outbox.send_stream_tokens(output.midway)
        for sequence, tokens in output.outbound.items():
            outbox.send(self._kv_sender.progress(sequence, tokens, now))
        if self._in_flight:
            self._begin_oldest_step(outbox, now)
            if self._in_flight[0].sample is None:
                outbox.work.append(self.scheduler.sample(self._in_flight[0]))

    def _begin_oldest_step(self, outbox: Outbox, now: float) -> None:
        self._step_began_s = now
        outbox.send(self._in_flight[0].handed_over)

    def _handle(self, event: Event, outbox: Outbox, now: float) -> None:
        match event:
            case Sampled():
                self._finish_step(event, outbox, now)
            case SampledShare() if sampled := self._acks.sampled(event):
                self._finish_step(sampled, outbox, now)
            case ExpertCounts():
                self._balancer.hear(event)
            case BandsComputed():
                outbox.send(self._kv_sender.send_bands(event, self._in_flight, now))
            case Compiled(number) if self._acks.completes(event):
                self.scheduler.rule_book.finish_compile(number)
            case AdapterRead() if replies := self._acks.completes(event):
                self._adapter_reads.finish(replies, outbox, now)
            case Copied() if self._acks.completes(event):
                self.cache.copies.finish(event)
            case Written() if whole := self._acks.written(event):
                outbox.send(self._sender_of(whole.transfer).written(whole, now))
            case Opened() if self._acks.opened(event):
                outbox.send(self._kv_receiver.apply(self._inbound.opened(), now))
            case SliceEnded(_, took_s):  # The cost model must not take that for the step's time.
                self._step_began_s = min(now, self._step_began_s + took_s)
                self._images.handle(event, outbox, now)
            case Tick():
                self._tick(event, outbox, now)
            case Pong() if self._acks.completes(event):
                is_stuck = bool(self._in_flight) and now >= self._step_began_s + _LONGEST_STEP_S
                outbox.has_pong = not is_stuck

            case protocol.Submit():
                outbox.send(self._intake.submit(event, now))
            case protocol.Cancel():
                outbox.send(self._intake.cancel(event, now))
            case protocol.Ping():
                self._routers.hear(event)
                if event.is_server_idle and self.is_idle:
                    outbox.send(self._prefaulter.commands())
            case protocol.CheckAdapter():
                self._adapter_reads.check(event, outbox)
            case protocol.RouterGone(router):
                if address := self._routers.forget(router):
                    outbox.gone.append(address)
                outbox.send(self._intake.drop_orphans(self._routers.is_lost, now))

            case protocol.Prefill():
                outbox.send(self._intake.prefill(event, now))
            case protocol.Fetch():
                outbox.send(self._lender.accept(event))
            case protocol.AbortTransfer(transfer) if transfer in self._lender:
                outbox.send(self._lender.abort(transfer))
            case protocol.AbortTransfer():
                outbox.send(self._kv_sender.abort(event))
            case protocol.TransferStatus():
                outbox.send(self._kv_receiver.receive(event, now))
            case protocol.PeerSilent(peer):
                self._lose(peer, outbox, now, has_exited=False)
            case protocol.PeerGone(peer):
                self._inbound.check_cannot_write(event, self._encoders.receiver)
                self._lose(peer, outbox, now, has_exited=True)
                self._intake.exited_peers.add(peer)
                outbox.gone.append(peer.address)

            case protocol.ListDisk():
                self._store.list_disk(event, outbox)
            case protocol.SaveCache():
                self._store.writer.save_all()
            case protocol.ResetCache():
                self._store.reset(event, outbox, now)
                self.scheduler.images.features.forget_all()
            case _ if isinstance(event, ImageNews):
                self._images.handle(event, outbox, now)
            case _ if isinstance(event, DiskEvent):
                self._store.handle(event, outbox, now)

    def _sender_of(self, transfer: str) -> KVSender | Lender:
        return self._lender if transfer in self._lender else self._kv_sender

    def _tick(self, tick: Tick, outbox: Outbox, now: float) -> None:
        outbox.work.append(tick)
        self._routers.tick()
        outbox.send(self._intake.drop_orphans(self._routers.is_lost, now))
        outbox.send(self._kv_receiver.apply(self._inbound.tick(now), now))
        outbox.send(self._store.loader.tick(now))
        if self._kv_receiver:
            # Routers that disagree on roles may have two workers wait for each other's blocks.
            outbox.send(self._kv_sender.refuse_blocked())
        for command in self._sender.tick(now):
            if isinstance(command, Notice):
                outbox.send(self._sender_of(command.transfer).pass_on([command]))
            else:  # A stuck write needs a new UCX agent. Receives use it too, so they restart it.
                outbox.send(self._kv_receiver.apply(self._inbound.reopen(), now))
        outbox.send(self._intake.forget_idle_rules())
        self.scheduler.adapters.tick()
        outbox.send(self._encoders.tick(now))

    def _lose(self, peer: protocol.Peer, outbox: Outbox, now: float, has_exited: bool) -> None:
        outbox.send(self._kv_sender.lose(peer))
        outbox.send(self._lender.lose(peer))
        outbox.send(self._kv_receiver.lose(peer, has_exited, now))
        outbox.send(self._encoders.lose(peer, has_exited, now))
        outbox.work.append(Unmap())
