"""Each CPU kernel computes what the plain torch reference does."""

import itertools
import os
import platform
import subprocess
import sys

import numba
import pytest
import torch

from workers.kernels import Pages, Spans, Ssm, cpu, reference
from workers.kernels.cpu import amx
from workers.kernels.cpu.matmul import to_bfloat16
from workers.models.architecture import Activation

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded_on_two_threads():
    torch.manual_seed(0)
    cpu.use_threads(2)


def close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True)


def spans(ranges, tables):
    starts = [0, *itertools.accumulate(map(len, ranges))]
    lists = (starts, list(itertools.chain(*ranges)), tables)
    return Spans(*(torch.as_tensor(values).int() for values in lists))


def test_torch_starts_no_threads_beside_the_kernels():
    """This can fail only as a process's first test, as it is in the run with AVX2."""
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (64, 33), (200, 2300), (70, 2048)])
def test_linear_and_embed(dtype, outputs, inputs):
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs)
    ours, theirs = cpu.pack(weight, bias), reference.pack(weight, bias)
    x = torch.randn(270, inputs).to(dtype).float()
    whole = cpu.linear(x, ours)
    close(whole, reference.linear(x, theirs))
    for rows in [*range(1, 14), 24, 25]:
        assert torch.equal(cpu.linear(x[:rows], ours), whole[:rows])
    tokens = torch.randint(outputs, (9,))
    assert torch.equal(cpu.embed(tokens, ours), reference.embed(tokens, theirs))


def test_float32_keeps_every_bit_of_its_inputs():
    x = torch.randn(3, 64)
    assert torch.equal(cpu.linear(x, cpu.pack(torch.eye(64), None)), x)


def test_rounding_to_bfloat16_is_torchs():
    edges = [0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, torch.inf, -torch.inf, torch.nan]
    x = torch.cat([torch.tensor(edges), torch.randn(993) * 100]).view(7, -1)
    close(to_bfloat16(x), x.bfloat16(), 0)


def test_a_tape_computes_from_what_its_inputs_hold_when_it_is_replayed():
    x, matrix = torch.zeros(3, 64), cpu.pack(torch.randn(70, 64).bfloat16(), torch.randn(70))

    def work():
        values, order = cpu.activate(cpu.linear(x, matrix), Activation.GATED_SILU).sort()
        return (values[:, 1:] * 2).add_(order[:, :-1])

    result = torch.empty(3, 34)
    replay = cpu.capture(lambda: result.copy_(work()))
    for _ in range(2):
        x.normal_()
        replay()
        assert torch.equal(result, work())


def test_norms():
    x, residual, weight = torch.randn(5, 75), torch.randn(5, 75), torch.randn(75)
    twin = residual.clone()
    close(cpu.add_norm(x, residual, weight, 0.1), reference.add_norm(x, twin, weight, 0.1))
    weight = torch.randn(3, 20)
    cpu.norm_heads(residual, weight, 0.1)
    reference.norm_heads(twin, weight, 0.1)
    close(residual, twin)


@pytest.mark.parametrize("kind", Activation)
def test_activations(kind):
    x = torch.randn(6, 150) * torch.tensor([[0], [0.1], [1], [10], [100], [1e4]])
    close(cpu.activate(x, kind), reference.activate(x, kind))


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "block", "dim"),
    [
        (torch.float32, 4, 2, 8, 16),
        (torch.bfloat16, 9, 3, 32, 64),
        (torch.float16, 26, 1, 5, 80),
    ],
)
@pytest.mark.parametrize("window", [None, 1, 11])
def test_attention_reads_only_what_was_written(dtype, heads, kv_heads, block, dim, window):
    pools = [torch.full((60, 2, kv_heads, block * dim), torch.nan, dtype=dtype) for _ in range(2)]
    ours, theirs = (
        Pages(p[:, 0].unflatten(2, (dim, block)), p[:, 1].unflatten(2, (block, dim))) for p in pools
    )
    tables = torch.randperm(60).view(3, 20)
    for ranges in ([range(70), range(1), range(32)], [range(70, 71), range(1, 40), range(32, 33)]):
        where = spans(ranges, tables)
        qkv = torch.randn(len(where.positions), (heads + 2 * kv_heads) * dim)
        angles = torch.rand(len(qkv), dim)
        queries = cpu.rotate_and_store(qkv, angles, ours, where)
        close(queries, reference.rotate_and_store(qkv, angles, theirs, where))
        close(*pools, max(2e-5, torch.finfo(dtype).eps))
        mixed = cpu.attend(queries, ours, where, 0.2, window)
        assert mixed.isfinite().all()
        # AMX rounds the queries and the attention weights to bfloat16.
        tolerance = 0.03 if amx.IS_USABLE and block == 32 else 2e-5
        close(mixed, reference.attend(queries, ours, where, 0.2, window), tolerance)


@pytest.mark.parametrize("window", [None, 11, 300])
def test_a_rows_attention_has_the_same_bits_in_any_chunk(window):
    pages = Pages(torch.randn(20, 3, 64, 32).bfloat16(), torch.randn(20, 3, 32, 64).bfloat16())
    table, queries = torch.randperm(20)[None], torch.randn(600, 9, 64)
    whole = cpu.attend(queries, pages, spans([range(600)], table), 0.2, window)
    expected = reference.attend(queries, pages, spans([range(600)], table), 0.2, window)
    close(whole, expected, 0.03)
    for start, stop in itertools.pairwise([0, 1, 6, 31, 32, 33, 290, 291, 599, 600]):
        where = spans([range(start, stop)], table)
        assert torch.equal(
            cpu.attend(queries[start:stop], pages, where, 0.2, window), whole[start:stop]
        )


@pytest.mark.parametrize(("heads", "groups", "size", "dim"), [(8, 4, 8, 8), (4, 1, 128, 80)])
def test_mamba_starts_from_zero_and_goes_on_from_its_slot(heads, groups, size, dim):
    channels = heads * dim + 2 * groups * size
    weight, bias = torch.randn(4, channels) / 2, torch.randn(channels)
    constants = (-torch.rand(heads), torch.randn(heads), torch.randn(heads), (0.05, 1.5))
    inputs = [torch.full((4, channels, 3), torch.nan) for _ in range(2)]
    ssms = [Ssm(*constants, torch.full((4, heads, size, dim), torch.nan)) for _ in range(2)]
    for ranges in ([range(150), range(1), range(2)], [range(150, 151), range(1, 3), range(2, 70)]):
        where = spans(ranges, [[3], [0], [1]])
        x, steps, gates = (
            torch.randn(len(where.positions), n) for n in (channels, heads, heads * dim)
        )
        xbc = cpu.convolve(x, weight, bias, inputs[0], where)
        close(xbc, reference.convolve(x, weight, bias, inputs[1], where))
        close(*inputs)
        y = cpu.scan(xbc, steps, gates, ssms[0], where)
        close(y, reference.scan(xbc, steps, gates, ssms[1], where), 5e-4)
        close(ssms[0].states, ssms[1].states, 1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_all_of_this_holds_with_only_avx2():
    features = "+sse2,+sse4.2,+avx,+avx2,+fma,+f16c"
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not only_avx2"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_tape_uses_fewer_threads_once_a_core_is_taken_back():
    x, matrix, cores = torch.ones(1, 64), cpu.pack(torch.eye(64), None), os.sched_getaffinity(0)
    replay = cpu.capture(lambda: cpu.linear(x, matrix))
    os.sched_setaffinity(0, [min(cores)])
    try:
        replay()
        assert numba.get_num_threads() == 1
    finally:
        os.sched_setaffinity(0, cores)
