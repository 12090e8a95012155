"""CPU kernels, compiled by Numba for the machine that they run on.

Activations are contiguous float32; weights and blocks are in the model's dtype. A row's result
does not depend on the rows beside it, so batching and chunking change no bit of an answer.
"""

from workers.kernels.cpu.attention import attend, rotate_and_store
from workers.kernels.cpu.elementwise import activate, add_norm, norm_heads
from workers.kernels.cpu.experts import mix_experts
from workers.kernels.cpu.jit import use_threads
from workers.kernels.cpu.mamba import convolve, scan
from workers.kernels.cpu.matmul import embed, linear, pack
from workers.kernels.cpu.tape import capture

__all__ = [
    "activate",
    "add_norm",
    "attend",
    "capture",
    "convolve",
    "embed",
    "linear",
    "mix_experts",
    "norm_heads",
    "pack",
    "rotate_and_store",
    "scan",
    "use_threads",
]
