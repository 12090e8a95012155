"""The CUDA kernels under `batch_invariant`: no row's bits depend on its batch or its chunk."""

from functools import partial

from workers.kernels import cuda
from workers.kernels.cuda import *  # noqa: F403

repack = partial(cuda.repack, invariant=True)
linear = partial(cuda.linear, invariant=True)
attend = partial(cuda.attend, invariant=True)
attend_chosen = partial(cuda.attend_chosen, invariant=True)
attend_latent = partial(cuda.attend_latent, invariant=True)
mix_experts = partial(cuda.mix_experts, invariant=True)
scan = partial(cuda.scan, invariant=True)
delta_rule = partial(cuda.delta_rule, invariant=True)
linear_each = partial(cuda.linear_each, invariant=True)
