"""CPU kernels, compiled by Numba for the machine that they run on.

Activations are contiguous float32; weights and blocks are in the model's dtype. A row's result
does not depend on the rows beside it, so batching and chunking change no bit of an answer. The one
exception is a long chunk of latent attention, which `invariant` leaves out.
"""

from workers.kernels.cpu import amx, jit, shorts, simd
from workers.kernels.cpu.attention import attend
from workers.kernels.cpu.elementwise import activate, add_norm, norm_heads
from workers.kernels.cpu.experts import linear_each, mix_experts
from workers.kernels.cpu.indexer import choose_runs, choose_tokens
from workers.kernels.cpu.latent_attention import attend_latent
from workers.kernels.cpu.mamba import convolve, delta_rule, scan
from workers.kernels.cpu.matmul import activation_dtype, embed, linear, pack, repack
from workers.kernels.cpu.pooling import pool_tokens
from workers.kernels.cpu.rotation import rotate_and_store
from workers.kernels.cpu.sampler import sample
from workers.kernels.cpu.sparse_attention import attend_chosen
from workers.kernels.cpu.streams import remix_streams
from workers.kernels.cpu.tape import capture
from workers.kernels.cpu.threads import use_threads
from workers.kernels.reference import route

# All that decides what `pack` gives.
PACKING = jit.SOURCES, simd.FEATURES, amx.IS_USABLE, shorts.IS_USABLE
KEYS_BY_TOKEN = False  # Attention multiplies a query by all of a block's tokens at once.

__all__ = [
    "KEYS_BY_TOKEN",
    "activate",
    "activation_dtype",
    "add_norm",
    "attend",
    "attend_chosen",
    "attend_latent",
    "capture",
    "choose_runs",
    "choose_tokens",
    "convolve",
    "delta_rule",
    "embed",
    "linear",
    "linear_each",
    "mix_experts",
    "norm_heads",
    "pack",
    "pool_tokens",
    "remix_streams",
    "repack",
    "rotate_and_store",
    "route",
    "sample",
    "scan",
    "use_threads",
]
