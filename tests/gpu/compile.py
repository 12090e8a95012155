"""Compiles the kernels at published models' sizes, for a GPU that need not be there.

TRITON_INTERPRET=0 python -m tests.gpu.compile 90 [float32]
"""

import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from workers.kernels import Matrix, Pages, Spans, Ssm, cuda
from workers.models.architecture import Activation

SHARED_BYTES = 99 << 10  # the least that a GPU since Ampere gives a program


def launch_all(dtype, rows, count, width):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def wide(*shape):
        return new(*shape, dtype=torch.float32)

    spans = Spans(*(new(*s, dtype=torch.int32) for s in [(count + 1,), (rows,), (count, width)]))
    cuda.add_norm(new(rows, 4096), wide(rows, 4096), wide(4096), 1e-5)
    cuda.norm_heads(new(rows, 6144), wide(40, 128), 1e-5)
    for kind in Activation:
        cuda.activate(new(rows, 28672), kind)
    for heads, kv_heads, dim in [(32, 8, 128), (4, 1, 256)]:
        pages = Pages(new(2, kv_heads, dim, 32), new(2, kv_heads, 32, dim))
        qkv = new(rows, (heads + 2 * kv_heads) * dim)
        queries = cuda.rotate_and_store(qkv, wide(rows, dim), pages, spans)
        cuda.attend(queries, pages, spans, 0.1, None)
    xbc = cuda.convolve(new(rows, 12288), wide(4, 12288), wide(12288), wide(2, 12288, 3), spans)
    ssm = Ssm(wide(128), wide(128), wide(128), (0.0, torch.inf), wide(2, 128, 128, 80))
    cuda.scan(xbc, new(rows, 128), new(rows, 10240), ssm, spans)
    up, down = Matrix(new(8, 1536, 2048), 1536, None), Matrix(new(8, 2048, 768), 2048, None)
    cuda.mix_experts(new(rows, 2048), wide(rows, 2), torch.zeros(rows, 2).long(), up, down)


def main(capability, dtype="bfloat16"):
    target, compiled = GPUTarget("cuda", int(capability), 32), {}
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    run = triton.JITFunction.run

    def only_compile(*arguments, **options):
        kernel = run(*arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    for shape in [(200, 1, 7), (1, 1, 1), (2, 1, 1)]:
        launch_all(getattr(torch, dtype), *shape)
    warm = len(compiled)
    for shape in [(256, 16, 16), (64, 64, 33), (33, 3, 2)]:
        launch_all(getattr(torch, dtype), *shape)
    assert len(compiled) == warm, "a new size of batch was compiled anew"
    assert len({kernel.name for kernel in compiled.values()}) == 9
    for kernel in compiled.values():
        print(kernel.name, kernel.metadata.shared)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES
    return compiled


if __name__ == "__main__":
    main(*sys.argv[1:])
