"""Quantized checkpoints give what the tools that wrote them say that they should."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests import checkpoints
from tests.checkpoints import prompt, tiny
from tests.rig import Rig
from tests.workers.test_loading import edited, load
from workers.models.loader import Loader
from workers.quantization.matrices import Quantized
from workers.quantization.scheme import read_scheme
from workers.settings import SetupError

FOLDER = Path(__file__).parents[1] / "quantized"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.json"))
server = pytest.mark.server


def reported(rig, tokens):
    ask = rig.answer(tokens, 1, prompt_logprobs=True)
    return torch.tensor([each.logprob for each in ask.prompt_logprobs()])


def error(rig, name):
    """The largest difference from the tool's own log-probabilities."""
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    return float(
        (reported(rig, expected["tokens"]) - torch.tensor(expected["logprobs"])).abs().max()
    )


def copied(name, tmp_path, edit):
    weights = load_file(FOLDER / name / "model.safetensors")
    edit(weights)
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((FOLDER / name / "config.json").read_text())
    return tmp_path


@pytest.fixture
def loaded(monkeypatch):
    """Every matrix that is loaded."""
    matrices, linear = [], Loader._linear

    def recorded(*arguments, **options):
        result = linear(*arguments, **options)
        matrices.append(result.matrix)
        return result

    monkeypatch.setattr(Loader, "_linear", recorded)
    return matrices


@server
@pytest.mark.parametrize("name", NAMES)
def test_each_tools_checkpoint_has_parity_whole_and_sharded(name, loaded):
    with Rig(FOLDER / name, aggregated=True) as alone:
        assert error(alone, name) < 2e-3
        expected = alone.answer(prompt(40))
    assert sum(isinstance(matrix, Quantized) for matrix in loaded) >= 3
    with Rig(FOLDER / name, context={"tensor_parallel": 2}) as pair:
        assert error(pair, name) < 2e-3
        assert pair.answer(prompt(40)).outputs == expected.outputs


@server
@pytest.mark.parametrize(
    ("family", "quantization", "loss"),
    [("llama", "int8", 0.06), ("qwen3_moe", "fp8", 0.2), ("nemotron_h", "int4", 0.8)],
)
def test_quantizing_on_load_loses_little_and_ignores_the_layout(family, quantization, loss):
    tokens, answers = prompt(60), []
    for ranks in (1, 2):
        with Rig(tiny(family), quantization=quantization, tensor_parallel=ranks) as rig:
            answers.append(reported(rig, tokens))
    torch.testing.assert_close(*answers, atol=2e-3, rtol=0)
    exact = checkpoints.logprobs(tiny(family), tokens)[range(59), tokens[1:]]
    assert 1e-3 < (answers[0] - exact).abs().mean() < loss


@server
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_every_family_takes_quantized_weights_and_an_fp8_cache(family):
    tokens = prompt(30)
    exact = checkpoints.logprobs(tiny(family), tokens)[range(29), tokens[1:]]
    with Rig(
        tiny(family), aggregated=True, quantization="int8", fp8_cache=True, graphs=None
    ) as rig:
        assert 1e-3 < (reported(rig, tokens) - exact).abs().median() < 0.3


@server
def test_in_16_bits_a_split_request_has_the_same_bits_as_an_unsplit_one():
    settings = {"dtype": "bfloat16", "max_num_tokens": 7}
    with Rig(FOLDER / "ct-w4a16", **settings) as pair:
        split = pair.answer(prompt(40))
    with Rig(FOLDER / "ct-w4a16", aggregated=True, dtype="bfloat16", graphs=None) as alone:
        assert error(alone, "ct-w4a16") < 0.5
        whole = alone.answer(prompt(40))
    assert [t.logprobs for t in split.tokens()] == [t.logprobs for t in whole.tokens()]


@server
def test_an_fp8_cache_halves_a_transfer_and_works_with_windows_and_the_host_tier():
    folder, prompts, sent = tiny("gemma3_text"), [prompt(60, seed) for seed in range(4)], {}
    small = {"cache_tokens": 96, "max_seq_len": 96, "host_cache_bytes": 1 << 20}
    with Rig(folder, aggregated=True, fp8_cache=True) as alone:
        expected = [alone.answer(tokens) for tokens in prompts]
    for fp8 in (False, True):
        with Rig(folder, fp8_cache=fp8, generation={"pipeline_parallel": 2}, **small) as pair:
            asks = [pair.answer(tokens) for tokens in prompts * 2]
            sent[fp8] = pair.status("generation").bytes_received
    assert sent[False] == 4 * sent[True]  # from float32
    for ask, plain in zip(asks, expected * 2, strict=True):
        assert [t.logprobs for t in ask.tokens()] == [t.logprobs for t in plain.tokens()]
    assert asks[-1].tokens()[0].cached_tokens


@server
@pytest.mark.parametrize("spelling", ["{0}_scale", "{0}_proj.{0}_scale"])
def test_an_fp8_cache_uses_the_checkpoints_scales(spelling, tmp_path):
    scales = {"k": torch.tensor([0.003, 0.7]), "v": torch.tensor([0.005])}  # Some values saturate.

    def add_scales(weights):
        for layer, part in itertools.product(range(3), "kv"):
            name = f"model.layers.{layer}.self_attn.{spelling.format(part)}"
            weights[name] = scales[part].clone()

    def rounded(x, part):
        scale = scales[part][:, None, None]
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attend(module, q, k, v, *rest, **options):
        return sdpa_attention_forward(module, q, rounded(k, "k"), rounded(v, "v"), *rest, **options)

    transformers.AttentionInterface.register("fp8_cache", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny("llama"), attn_implementation="fp8_cache"
    )
    tokens = prompt(30)
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(1)[range(29), tokens[1:]]
    with Rig(edited(tmp_path, add_scales), aggregated=True, fp8_cache=True, tensor_parallel=2) as r:
        # A value that lies near a tie may round the other way, which moves the tokens after it.
        assert (reported(r, tokens) - expected).abs().median() < 2e-3


@server
@pytest.mark.parametrize(
    ("settings", "field"),
    [({"quantization": "int8"}, "quantization"), ({"fp8_cache": True}, "kv_cache_dtype")],
)
def test_the_fingerprint_covers_both_settings(settings, field):
    plain = load(tiny("llama")).fingerprint
    assert plain.mismatch(load(tiny("llama"), **settings).fingerprint).startswith(field)


@server
@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("ct-w8a16", "q_proj.weight_scale", lambda x: x.repeat(1, 3), "fits no group size"),
        ("gptq-asym", "q_proj.g_idx", lambda x: x + 1, "a group that has no scale"),
        ("gptq-actorder", "q_proj.g_idx", None, "lacks the weight .*g_idx"),
        ("ct-w4a16-asym-actorder", "q_proj.weight_zero_point", None, "lacks the weight .*zero"),
        ("modelopt-nvfp4", "q_proj.weight_scale_2", None, "lacks the weight .*scale_2"),
        ("ct-nvfp4", "q_proj.weight_global_scale", lambda x: 0 * x, "cannot be 0"),
        ("ct-fp8-static", "k_scale", lambda x: 0 * x, "k_scale is not a positive"),
        ("awq", "q_proj.scales", lambda x: x / 0, "a scale of the weight .*q_proj"),
        ("ct-mxfp4", "q_proj.weight_scale", lambda x: x.fill_(255), "a scale of the weight"),
        ("fp8-block", "q_proj.weight_scale_inv", lambda x: x * torch.nan, "a scale of the weight"),
        ("awq", "q_proj.qzeros", lambda x: x[:1], r"qzeros has shape \[1, "),
        (
            "fp8-block",
            "q_proj.weight",
            lambda x: x.view(torch.uint8).fill_(255).view(x.dtype),
            "NaN",
        ),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(name, key, change, message, tmp_path):
    def damage(weights):
        full = f"model.layers.0.self_attn.{key}"
        whole = weights.pop(full)
        weights.update({full: change(whole)} if change else {})

    with pytest.raises(SetupError, match=message):
        load(copied(name, tmp_path, damage), fp8_cache=True)


@server
def test_a_g_idx_of_zeros_is_no_order(tmp_path):
    def blank(weights):
        weights.update({key: 0 * each for key, each in weights.items() if key.endswith("g_idx")})

    with Rig(copied("gptq-asym", tmp_path, blank), aggregated=True) as rig:
        assert error(rig, "gptq-asym") < 2e-3


@server
def test_one_expert_in_order_leaves_all_the_experts_quantized(tmp_path, loaded):
    def sort(weights):
        for key in [key for key in weights if "experts.1." in key and key.endswith("g_idx")]:
            weights[key] = weights[key].sort().values

    load(copied("gptq-actorder", tmp_path, sort))
    assert sum(isinstance(matrix, Quantized) for matrix in loaded) == 4


@server
def test_a_config_that_ignores_every_layer_changes_nothing(tmp_path):
    with Rig(edited(tmp_path, quantization_config={"quant_method": "fp8"}), aggregated=True) as rig:
        rig.folder = tiny("llama")
        rig.check(rig.answer(prompt(9)))


def group(**weights):
    weights = {"weights": {"num_bits": 4, "type": "int", "strategy": "group"} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized"} | {
        "config_groups": {"group_0": weights}
    }


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "gptq", "bits": 3}, "bits of 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*gate": {"bits": 2}}}, "bits of 2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (group(num_bits=3), "num_bits of 3"),
        (group() | {"format": "marlin-24"}, "marlin-24"),
        (group() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "awq", "w_bit": 3}, "bits of 3"),
        ({"group_size": 64, "bits": 4}, "no quant_method"),
        (["gptq"], "malformed"),
    ],
)
def test_any_other_scheme_is_refused_by_name(config, named):
    with pytest.raises(SetupError, match=named):
        read_scheme({"quantization_config": config}, None)
