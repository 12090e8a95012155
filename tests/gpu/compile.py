"""Compiles the kernels at published models' sizes, for a GPU that need not be there.

TRITON_INTERPRET=0 python -m tests.gpu.compile 90 [float32]
"""

import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from workers.kernels import Matrix, Pages, Samplers, Spans, Ssm, cuda
from workers.kernels.cuda import invariant
from workers.models.architecture import Activation

# The least that any GPU since Ampere gives a program, and what Hopper does.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


def launch_all(dtype, rows, count, width):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def wide(*shape):
        return new(*shape, dtype=torch.float32)

    def whole(*shape):
        return new(*shape, dtype=torch.int32)

    spans = Spans(whole(count + 1), whole(rows), whole(count, width))
    samplers = Samplers(whole(9, 4616), whole(9, 128_256))
    cuda.sample(wide(count, 128_256), whole(count, 6), whole(1, 4008), samplers, whole(count))
    invariant.linear(new(rows, 4096), Matrix(new(6144, 4096), 6144, None))
    cuda.add_norm(new(rows, 4096), wide(rows, 4096), wide(4096), 1e-5)
    cuda.norm_heads(new(rows, 6144), wide(40, 128), 1e-5)
    for kind in Activation:
        cuda.activate(new(rows, 28672), kind)
    for heads, kv_heads, dim in [(32, 8, 128), (4, 1, 256)]:
        pages = Pages(new(2, kv_heads, 32, dim).mT, new(2, kv_heads, 32, dim))
        qkv = new(rows, (heads + 2 * kv_heads) * dim)
        queries = cuda.rotate_and_store(qkv, wide(rows, dim), pages, spans)
        cuda.attend(queries, pages, spans, 0.1, None)
    invariant.attend(queries, pages, spans, 0.1, None)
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

    def first_is_fastest(tuner, *arguments, config, **options):
        if every_choice or config is tuner.configs[0]:
            only_compile(tuner.fn, *arguments, **options, **config.all_kwargs())
        return [tuner.configs.index(config)]

    triton.JITFunction.run = only_compile
    triton.runtime.Autotuner._bench = first_is_fastest
    # These made-up timings must not reach the cache of a real GPU.
    triton.runtime.Autotuner.check_disk_cache = lambda tuner, key, configs, bench: bench()
    every_choice = int(capability) == 90
    for shape in [(200, 1, 7), (1, 1, 1)]:
        launch_all(getattr(torch, dtype), *shape)
    warm = len(compiled)
    for shape in [(256, 16, 16), (64, 64, 33), (33, 3, 2)]:
        launch_all(getattr(torch, dtype), *shape)
    assert len(compiled) == warm, "a new size of batch was compiled anew"
    assert len({kernel.name for kernel in compiled.values()}) == 12
    for kernel in compiled.values():
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(dump, text=True))
        has_product = "tt.dot" in kernel.asm["ttir"] and dtype != "float32"
        print(kernel.name, kernel.metadata.shared, usage[0], "wgmma" in kernel.asm["ptx"])
        assert kernel.metadata.shared <= SHARED_BYTES[int(capability)]
        assert not has_product or "mma" in kernel.asm["ptx"], "a product misses the tensor cores"
    return compiled


if __name__ == "__main__":
    main(*sys.argv[1:])
