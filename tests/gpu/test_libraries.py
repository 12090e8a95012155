"""Our bindings against the real libraries of the `kernels` extra: see `make test-libraries`.

Without a GPU, fla-core runs in Triton's interpreter. The other two need nvcc and a GPU, so only our
arguments are checked, against their own signatures and Humming's own check of a checkpoint.
"""

import ast
import inspect
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl
from triton.runtime import Autotuner

from tests.gpu.hardware import REAL, needs_gpu, needs_no_gpu
from tests.gpu.test_kernels import HALF, there
from tests.workers.test_kernels import FP8, check_delta_rule, quantized, spans
from workers.kernels import Pages, Ssm
from workers.kernels.cuda import attention, libraries, repacking
from workers.kernels.cuda.attention_kernel import AttentionCall
from workers.kernels.cuda.libraries import fla, flashinfer, humming
from workers.kernels.cuda.recurrence_kernel import RecurrenceCall
from workers.models.loader import _stacked
from workers.quantization import Code

delta_rule = sys.modules["workers.kernels.cuda.delta_rule"]  # Its function hides the module.
FORMS = [(Code.INT4, 128), (Code.INT8, 256), (Code.FP4, 16), (Code.FP4, 32)]


def needs(library):
    return pytest.mark.skipif(library.NAME not in libraries.installed(), reason="not installed")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def runnable_fla(monkeypatch):
    """The interpreter cannot time a kernel, and its loops count in Python's integers."""
    from fla.ops.common import chunk_delta_h

    def tensor_range(*bounds):
        return (tl.full([], number, tl.int32) for number in range(*bounds))

    if not REAL:
        monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
        monkeypatch.setattr(chunk_delta_h, "range", tensor_range, raising=False)


@needs(fla)
def test_fla_goes_on_from_each_slot_beside_decodes_and_drafts(runnable_fla):
    def run(vkq, steps, ssm, where):
        call = RecurrenceCall(vkq, steps, ssm, where)
        return delta_rule.run(call, "triton" if where.is_decoding else fla.NAME)

    check_delta_rule(SimpleNamespace(delta_rule=run), there, HALF, 32, 32, 0.03)


@needs(fla)
def test_fla_passes_its_trial(runnable_fla):
    rates = -torch.rand(2)
    ssm = Ssm(rates, 0 * rates, torch.randn(2), (0.0, torch.inf), torch.zeros(1, 2, 32, 32))
    like = RecurrenceCall(torch.zeros(1, 128, dtype=HALF), torch.zeros(1, 4, dtype=HALF), ssm, None)
    trial = delta_rule.trial(there(like), 256)
    assert trial.error("triton") < 0.01 and trial.error(fla.NAME) < 0.01


def matrix_and_weights(code, group, experts):
    made = [quantized(code, 256, group, False, torch.bfloat16, 256) for _ in range(experts or 1)]
    matrix = _stacked(experts, lambda number: made[number][0]) if experts else made[0][0]
    bias = torch.randn(matrix.data.shape[:-1]).bfloat16()
    return replace(matrix, bias=bias), torch.stack([weights for _, weights in made]).squeeze(0)


@needs(humming)
@pytest.mark.parametrize("experts", [None, 3])
@pytest.mark.parametrize(("code", "group"), FORMS)
def test_humming_accepts_our_weights_as_a_checkpoint(code, group, experts):
    from humming.schema import BaseWeightSchema

    matrix, weights = matrix_and_weights(code, group, experts)
    tensors = humming.weight_tensors(matrix)
    schema = BaseWeightSchema.from_config(
        humming.weight_config(matrix) | {"quant_method": "humming"}
    )
    schema.validate_tensors(tensors, 256, 256, torch.bfloat16, experts, has_bias=True)

    def unpacked(words):
        shifts = torch.arange(0, 32, code.bits)
        return (words[..., None] >> shifts & 2**code.bits - 1).flatten(-2)

    if code.is_integer:
        zeros = unpacked(tensors["zero_point"].mT).mT.repeat_interleave(group, -1)
        scales = tensors["weight_scale"].repeat_interleave(group, -1)
        torch.testing.assert_close((unpacked(tensors["weight"]) - zeros) * scales.float(), weights)


@needs(humming)
@needs_no_gpu
def test_our_calls_fit_hummings_signatures(monkeypatch):
    from humming import layer

    real, calls = layer.HummingLayer, []

    class Checked:
        weight = torch.zeros(1)

        def __getattr__(self, name):
            def method(*arguments, **options):
                inspect.signature(getattr(real, name)).bind(self, *arguments, **options)
                calls.append(name)

            return method

        def __init__(self, **options):
            self.__getattr__("__init__")(**options)

        def __call__(self, *arguments, **options):
            layer.GemmType(options["compute_config"]["gemm_type"])
            self.forward(*arguments, **options)

    monkeypatch.setattr(layer, "HummingLayer", Checked)
    repacked = humming.repack(matrix_and_weights(Code.INT4, 128, 3)[0])
    for starts in (None, torch.zeros(4)):
        humming.multiply(torch.zeros(1, 256), repacked, starts)
    assert calls == ["__init__", "load_from_tensors", "transform", "forward", "forward"]


@needs(humming)
@needs_gpu
@pytest.mark.parametrize("experts", [None, 8])
@pytest.mark.parametrize(("code", "group"), FORMS)
def test_humming_passes_its_trial(code, group, experts):
    matrix, _ = matrix_and_weights(code, group, experts)
    assert repacking._trial(there(matrix)).error(humming.NAME) < 0.01


def decode_call(cached, window):
    keys, values = there(torch.zeros(2, 4, 2, 32, 128).to(cached))
    where = there(spans([range(40, 41), range(3, 4)], [[0, 1], [2, 3]]))
    queries, sinks = there(torch.zeros(2, 8, 128, dtype=HALF)), there(torch.randn(8))
    return AttentionCall(queries, Pages(keys.mT, values), where, 0.1, window, sinks)


@needs(flashinfer)
@needs_no_gpu
def test_flashinfers_own_wrapper_takes_our_arguments(monkeypatch):
    """Its package cannot be imported without CUDA, so that one function is run from its source."""
    path = metadata.distribution("flashinfer-python").locate_file("flashinfer/decode.py")
    name, seen = "xqa_batch_decode_with_kv_cache", {}
    (function,) = (n for n in ast.parse(path.read_text()).body if getattr(n, "name", "") == name)
    function.decorator_list = []
    scope = {
        "torch": torch,
        "device_support_pdl": lambda device: False,
        "get_device_sm_count": lambda device: 132,
        "xqa": lambda *arguments, **options: seen.update(options, arguments=arguments),
    }
    exec(f"from __future__ import annotations\n{ast.unparse(function)}", scope)
    monkeypatch.setitem(sys.modules, "flashinfer.decode", SimpleNamespace(**scope))
    call = decode_call(HALF, window=9)
    assert flashinfer.takes(call)
    flashinfer.decode(call, call.new_result())
    queries, keys, _, _, lengths, out, _, _, kv_heads, block_tokens = seen["arguments"]
    assert queries.shape == out.shape == (2, 1, 8, 128) and keys.stride(-1) == 1
    assert (kv_heads, block_tokens, lengths.tolist()) == (2, 32, [[41], [4]])
    assert seen["sliding_win_size"] == 9 and seen["q_scale"] == pytest.approx(0.1 * 128**0.5)


@needs(flashinfer)
@needs_gpu
@pytest.mark.parametrize(("cached", "window"), [(HALF, None), (HALF, 99), (FP8, None)])
def test_flashinfer_passes_its_trial(cached, window):
    trial = attention._trial(decode_call(cached, window), attention.DECODES, 4096)
    assert trial.error(flashinfer.NAME) < 0.015
