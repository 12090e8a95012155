"""The layouts that are worth simulating, by a rough bound on what each kind of worker can serve."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from disagg.bench.stream import Limits
from disagg.config.merge import load
from disagg.flags import Flags
from disagg.plan.estimated import Estimated
from disagg.plan.measured import Measured
from disagg.plan.simulation import Spec
from disagg.plan.workload import Workload
from router.settings import RouterSettings
from transceiver.layout import Shard
from workers.cache.sizing import size_pools
from workers.models.catalog import Model
from workers.protocol import Role
from workers.settings import SetupError

_AGGREGATED, _SPLIT = 2, 3  # layouts of each kind
_CELL = 8  # workers, at most
_LARGEST_BLOCK = 256
_PACED = 0.8  # A step's time varies, so prefill is paced to this share of the longest ITL.
_PACED_FOR_TPOT = 0.95  # A mean varies less.
# The keys that a plan has no use for, and that need a cluster or secrets.
UNUSED: dict[str, Any] = {"tenants": [], "router_nodes": []}
_Size = tuple[int, int]  # tensor-parallel ranks, and pipeline stages


class Bound(NamedTuple):
    rate: float  # requests a second
    lifetime_s: float  # of a request, at that rate
    streams: float  # on each worker that decodes


@dataclass(frozen=True)
class Layout:
    specs: Mapping[Role, Spec]
    router: RouterSettings
    config: Mapping[str, Any]  # that `serve` takes
    bound: Bound

    def count(self, role: Role) -> int:
        return self.specs[role].count

    @property
    def ranks(self) -> int:
        return sum(spec.count * spec.settings.ranks for spec in self.specs.values())

    @property
    def name(self) -> str:
        if not self.count(Role.CONTEXT):
            return self._name_of(Role.GENERATION, "aggregated")
        return " + ".join(self._name_of(role, role) for role in Role)

    def _name_of(self, role: Role, kind: str) -> str:
        settings = self.specs[role].settings
        sizes = {"TP": settings.tensor_parallel, "PP": settings.pipeline_parallel}
        named = [f"{name}{size}" for name, size in sizes.items() if size > 1]
        return " ".join([str(self.count(role)), kind, *named])


@dataclass(frozen=True)
class Layouts:
    model: Model
    config: Mapping[str, Any]  # to start from
    hardware: Estimated | Measured
    workload: Workload
    limits: Limits

    def promising(self) -> list[Layout]:
        units, sizes = self.hardware.units, self._sizes_that_fit()
        whole = [self.make(0, units // math.prod(size), size, size) for size in sizes]
        if self.hardware.device == "cpu" and whole[0].count(Role.GENERATION) > 1:
            whole.append(self.make(0, 1, sizes[0], sizes[0]))  # It has all the cores.
        split = []
        for pair in itertools.product(sizes, sizes):
            one, (first, second) = self.make(1, 1, *pair), map(math.prod, pair)
            prefills, decodes = self._rates(one.specs)
            # A large layout is made of equal cells, so that one of them can be simulated for all.
            cells = [(c, g) for c in range(1, _CELL) for g in range(1, _CELL + 1 - c)]
            repeats = {(c, g): units // (c * first + g * second) for c, g in cells}
            counts = sorted({(c * n, g * n) for (c, g), n in repeats.items() if n})
            # A spare context worker can decode, so one too many costs less than one too few.
            counts.sort(key=lambda each: -min(each[0] * prefills, 1.1 * each[1] * decodes))
            split += [self.make(*each, *pair) for each in counts[:2]]
        return _best(whole, _AGGREGATED) + _best(split, _SPLIT)

    def make(self, context: int, generation: int, *sizes: _Size) -> Layout:
        """Raises `SetupError` if the model does not fit."""
        pace_s = min(_PACED * self.limits.gap_s, _PACED_FOR_TPOT * self.limits.tpot_s)
        keys = {"itl_goal_ms": round(1e3 * pace_s, 3), **self.config}
        for role, count, (tensor, stages) in zip(Role, (context, generation), sizes, strict=True):
            own = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
            before = keys.get(f"{role}_servers") or {}
            keys[f"{role}_servers"] = before | {"num_instances": count} | own
        config, model, specs = load(Flags(config=keys | UNUSED)), self.model, {}
        for role, count in config.counts.items():
            settings = config.worker(role, self.hardware.device, model.has_fixed_state)
            # Larger blocks waste a few percent of the cache, and are far quicker to simulate.
            coarse = min(_LARGEST_BLOCK, 1 << int(self.workload.means[0] / 30).bit_length())
            settings = replace(settings, tokens_per_block=max(settings.tokens_per_block, coarse))
            dtype = model.dtype if settings.dtype == "auto" else settings.dtype
            width = 1 if settings.fp8_cache else 4 if dtype == "float32" else 2
            layout = model.layout(width, settings.tokens_per_block, Shard())
            quota, costs = self.hardware.fit(settings, layout, self.workload.longest)
            pools = size_pools(layout, settings, quota, self.workload.longest)
            if pools.max_seq_len < self.workload.longest:
                raise SetupError(
                    f"its KV cache holds {pools.max_seq_len:,} tokens, and a request has "
                    f"{self.workload.longest:,}."
                )
            specs[role] = Spec(count, settings, layout, quota, pools, costs)
        return Layout(specs, config.router, keys, self._bound(specs))

    @property
    def _step_goal_s(self) -> float:
        return min(self.limits.gap_s, self.limits.tpot_s)

    def _sizes_that_fit(self) -> list[_Size]:
        """Stages are used only if no single machine holds the model."""
        sizes, reasons = list[_Size](), dict[_Size, SetupError]()
        for size in self.hardware.parallel_sizes():
            try:
                if not sizes or size[1] == sizes[0][1]:
                    self.make(0, 1, size, size)
                    sizes.append(size)
            except SetupError as error:
                reasons[size] = error
        if not sizes:
            size = max(reasons, key=lambda size: (math.prod(size), size))
            raise SetupError(
                f"the model does not fit on {self.hardware.units} of these. With TP {size[0]} and "
                f"PP {size[1]}: {reasons[size]}"
            )
        return sizes

    def _bound(self, specs: Mapping[Role, Spec]) -> Bound:
        context, generation = specs[Role.CONTEXT], specs[Role.GENERATION]
        busy = context.count + generation.count
        rate, *others = self._decoding(generation, not context.count, busy)
        rate *= generation.count
        if context.count:
            rate = min(rate, context.count * self._prefilling(context, busy))
        return Bound(rate, *others)

    def _rates(self, specs: Mapping[Role, Spec]) -> tuple[float, float]:
        decoding = self._decoding(specs[Role.GENERATION], False, self.hardware.units)
        return self._prefilling(specs[Role.CONTEXT], self.hardware.units), decoding.rate

    def _prefilling(self, spec: Spec, busy: int) -> float:
        (prompt, new, _), tokens = self.workload.means, spec.settings.max_num_tokens
        step_s = spec.costs.step_s(
            max(1, tokens / new), tokens, 0, tokens * (prompt - new / 2), busy
        )
        rate = tokens / new / step_s * spec.settings.pipeline_parallel
        return (
            rate / max(1, 2 / rate / self.limits.first_token_s) ** 2
        )  # It must have time to queue.

    def _decoding(self, spec: Spec, prefills: bool, busy: int) -> Bound:
        """With the largest batch that meets the ITL goal. A step has its share of the prefill."""
        (prompt, new, answer), settings = self.workload.means, spec.settings
        stages, goal_s = settings.pipeline_parallel, settings.itl_goal_s or self._step_goal_s
        most = min(settings.batch_slots, spec.quota_tokens / (prompt + answer))
        for streams in (max(1, most * 0.9**n) for n in itertools.count()):
            rows = max(1, streams / stages)
            chunk = rows * new / answer * prefills
            work = rows + chunk, rows * (prompt + answer / 2), chunk * (prompt - new / 2)
            step_s = spec.costs.step_s(rows, *work, busy)
            if step_s <= goal_s or streams == 1:
                break
        return Bound(streams / answer / step_s, answer * step_s, streams)


def _best(layouts: list[Layout], count: int) -> list[Layout]:
    return sorted(layouts, key=lambda layout: -layout.bound.rate)[:count]


def cell(layout: Layout, workers: int) -> tuple[dict[Role, Spec], float]:
    """About so many workers in the same proportions, and how many times the layout has those."""
    counts = [layout.count(role) for role in Role]
    parts = math.gcd(*counts)
    taken = min(parts, max(1, workers * parts // sum(counts)))
    specs = {r: replace(s, count=s.count // parts * taken) for r, s in layout.specs.items()}
    return specs, parts / taken
