"""The CPU kernels under `batch_invariant`. Only latent attention differs from the usual ones."""

from functools import partial

from workers.kernels import cpu
from workers.kernels.cpu import *  # noqa: F403

attend_latent = partial(cpu.attend_latent, invariant=True)
