"""A mixture of experts (MoE)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.gating import SILU, Activation, Routing
from workers.models.architecture import Mixer, Size
from workers.models.batch import Batch
from workers.models.layer import Layer
from workers.models.loader import ALL, Loader, Rows
from workers.models.mixers.mlp import Mlp
from workers.models.stored import Projection
from workers.settings import SetupError


@dataclass(frozen=True)
class Experts(Mixer):
    """MLPs, of which each token uses a few."""

    count: int
    width: int
    routing: Routing
    activation: Activation = SILU
    shared: Mlp | None = None  # an expert that every token uses
    shared_gate: str | None = None  # the weight whose sigmoid scales that expert
    latent_dim: int | None = None  # The experts work on a projection of this size.
    # As gpt-oss has them: all with biases, gates and ups in turns, and as [input, output].
    is_interleaved: bool = False
    # As Llama 4 has them: a token's one expert gets its input times the sigmoid of its logit.
    weighs_input: bool = False

    def __post_init__(self) -> None:
        routing = self.routing
        each, spare = divmod(self.count, routing.groups)
        if spare or not 0 < routing.chosen <= each * min(routing.groups, routing.chosen_groups):
            raise SetupError(
                f"config.json: num_experts_per_tok of {routing.chosen} cannot be had from "
                f"{self.count} experts, with an n_group of {routing.groups}."
            )

    def load(self, loader: Loader) -> Layer:
        return ExpertsLayer(self, loader)

    def size(self, hidden: int) -> Size:
        each = Mlp("", self.width, self.activation).size(self.latent_dim or hidden).dense
        dense = hidden * (self.count + 2 * (self.latent_dim or 0))
        dense += self.shared.size(hidden).dense if self.shared else 0
        return Size(dense, self.count * each, self.routing.chosen * each, experts=self.count)


class ExpertsLayer(Layer):
    """Expert parallelism: each rank holds some of the experts, whole."""

    def __init__(self, spec: Experts, loader: Loader) -> None:
        self._spec = spec
        self._kernels = loader.kernels
        name = spec.prefix
        router = [Rows(f"{name}.gate", spec.count, ALL)]
        is_corrected = spec.routing.is_corrected
        self._router = loader.sensitive(router, spec.is_interleaved, exact=is_corrected)
        self._correction = None
        if is_corrected:
            self._correction = loader.vector(f"{name}.gate.e_score_correction_bias", spec.count)
        self._shared = spec.shared.load(loader) if spec.shared else None
        self._shared_gate = self._narrow = self._widen = None
        if spec.shared_gate:
            self._shared_gate = loader.sensitive([Rows(spec.shared_gate, 1, ALL)])
        if dim := spec.latent_dim:
            self._narrow = loader.column_parallel([Rows(f"{name}.fc1_latent_proj", dim, ALL)])
            self._widen = loader.row_parallel(f"{name}.fc2_latent_proj", dim, ALL)
        self._ours = loader.parallel.share(spec.count)
        is_transposed = spec.is_interleaved or self._has_outputs_last(loader)
        if rows := [self._rows(loader, number, is_transposed) for number in self._ours]:
            self._up = loader.experts([up for up, _ in rows], spec.is_interleaved).matrix
            self._down = loader.experts([down for _, down in rows], spec.is_interleaved).matrix

    def _has_outputs_last(self, loader: Loader) -> bool:
        """Whether stacks are [expert, input, output]. Qwen3-VL's are found in both orders.

        One of the two stacks may be square, but never both.
        """
        spec = self._spec
        outputs = {"gate_up": 2 * spec.width, "down": spec.latent_dim or loader.architecture.hidden}
        return all(
            loader.checkpoint.shape(f"{spec.prefix}.experts.{part}_proj")[-1:] == (count,)
            for part, count in outputs.items()
        )

    def _rows(
        self, loader: Loader, number: int, is_transposed: bool
    ) -> tuple[list[Rows], list[Rows]]:
        """A checkpoint has tensors for each expert, or for all of a layer's at once."""
        spec = self._spec
        width = self._spec.width
        inputs = spec.latent_dim or loader.architecture.hidden

        def find(part: str) -> Projection:
            own = Projection(f"{spec.prefix}.experts.{number}.{part}_proj")
            stack = Projection(f"{spec.prefix}.experts.{part}_proj", number, is_transposed)
            return stack if stack.exists(loader.checkpoint) else own

        parts = ("gate", "up") if spec.activation else ("up",)
        ups = [Rows(find(part), width, ALL, inputs) for part in parts]
        if (fused := find("gate_up")).exists(loader.checkpoint):
            halves = [slice(0, None, 2), slice(1, None, 2)] if spec.is_interleaved else [ALL]
            ups = [Rows(fused, 2 * width, half, inputs) for half in halves]
        return ups, [Rows(find("down"), inputs, ALL, width)]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        logits = self._router(x, batch)
        weights, chosen = self._choose(logits)
        inputs = x
        if self._spec.weighs_input:
            inputs = (x * _sigmoid(logits.gather(1, chosen))).to(x.dtype)
        out = self.mix(inputs, weights, chosen, batch)
        if not self._shared:
            return out
        shared = self._shared(x, batch)
        if self._shared_gate:
            shared.mul_(_sigmoid(self._shared_gate(x, batch)))
        return out.add_(shared)

    def route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's weights and experts."""
        return self._choose(self._router(x, batch))

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.route(logits, self._spec.routing, self._correction)

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        if not self._ours:
            return torch.zeros_like(x)
        x = self._narrow(x, batch) if self._narrow else x
        chosen = chosen - self._ours.start if self._ours.start else chosen
        out = self._kernels.mix_experts(
            x, weights, chosen, self._up, self._down, self._spec.activation
        )
        return self._widen(out, batch) if self._widen else out


def _sigmoid(x: Tensor) -> Tensor:
    """In float32, torch's last bit depends on where in a tensor an element lies."""
    return x.double().sigmoid_().float()
