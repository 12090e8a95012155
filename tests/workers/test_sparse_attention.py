"""Sparse attention in whole workers. Every prompt here is longer than an indexer's choice."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import configured, prompt, tiny
from tests.rig import BLOCK, Rig
from tests.workers.test_ranks import PAIRS
from tests.workers.test_variants import assert_parity, saved
from workers.settings import DecodingType, Speculation

pytestmark = pytest.mark.server


@pytest.mark.parametrize("pair", ["tp2-pp3", "dp3-dp2pp2"])
def test_a_choice_serves_a_layer_on_a_later_stage(pair):
    with Rig(tiny("glm_moe_dsa"), *PAIRS[pair]) as rig:
        asks = [rig.ask(prompt(length), 6) for length in (45, 11)]
        rig.finish()
        for ask in asks:
            rig.check(ask)
        rig.check(rig.answer(prompt(20), 3))  # Now only one DP rank has rows.


def test_index_keys_are_sent_once_and_only_for_the_layers_that_have_an_indexer():
    with Rig(tiny("glm_moe_dsa"), context={"tensor_parallel": 2}) as pair:
        pair.check(pair.answer(prompt(4 * BLOCK)))
        token_bytes = 4 * (3 * (24 + 8) + 2 * 16)
        assert pair.status("context").bytes_sent == 4 * BLOCK * token_bytes


def test_in_fp8_index_keys_come_back_from_host_memory_to_the_bit():
    small = {"cache_tokens": 64, "max_seq_len": 64, "host_cache_bytes": 1 << 20}
    with Rig(tiny("glm_moe_dsa"), aggregated=True, fp8_cache=True, **small) as rig:
        first, *_, again = [rig.answer(prompt(50, seed)) for seed in (0, 1, 2, 0)]
    assert again.tokens()[0].cached_tokens == 48
    assert [t.logprobs for t in again.tokens()] == [t.logprobs for t in first.tokens()]


def test_a_rejected_draft_leaves_no_index_key_that_changes_an_answer(always_drafts):
    """With only three tokens to choose from, every n-gram soon has been seen before."""
    settings = {"aggregated": True, "fp8_cache": True, "overlap": False, "graphs": None}
    answers = []
    for speculation in (None, Speculation(DecodingType.NGRAM, 4)):
        with Rig(tiny("deepseek_v32"), speculation=speculation, **settings) as rig:
            ask = rig.answer([7, 8, 9] * 5, 60, logit_bias=dict.fromkeys((7, 8, 9), 50.0))
            answers.append([(t.token, t.logprobs) for t in ask.tokens()])
            status = rig.status("generation")
    assert answers[0] == answers[1]
    assert 5 < status.accepted_tokens < status.draft_tokens - 5


def test_the_published_fp8_form_is_what_its_weights_widen_to(tmp_path):
    """Blocks of weights share a scale. An indexer's `weights_proj` is not quantized."""
    config = configured("glm_moe_dsa", hidden_size=64, q_lora_rank=32)
    plain, packed = saved(tmp_path / "plain", config), saved(tmp_path / "packed", config)
    weights = load_file(plain / "model.safetensors")
    small = weights.copy()
    for name, weight in weights.items():
        if "self_attn" in name and weight.dim() == 2 and "weights_proj" not in name:
            grid = [-(-size // 32) for size in weight.shape]
            scales = small[f"{name}_scale_inv"] = 2.0 ** torch.randint(-9, -4, grid)
            spread = scales.kron(torch.ones(32, 32))[: len(weight), : weight.shape[1]]
            small[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            weights[name] = small[name].float() * spread
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(small, packed / "model.safetensors")
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    scheme |= {"activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    given = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(given | {"quantization_config": scheme}))
    assert_parity(packed, reference=plain, tensor_parallel=2)
