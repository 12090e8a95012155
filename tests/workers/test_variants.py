"""Forms in which families are published, beyond the tiny checkpoint of each."""

import builtins
import collections
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import checkpoints
from tests.checkpoints import YARN, configured, prompt, randomized, tiny
from tests.rig import BLOCK, Rig
from tests.workers.test_loading import load
from workers.models.catalog import identify
from workers.models.sharding import check_layout
from workers.settings import SetupError, WorkerSettings

pytestmark = pytest.mark.server

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
TOWER |= {"num_hidden_layers": 1, "depth": 1, "num_heads": 1, "head_dim": 16}
TOWER |= {"num_key_value_heads": 1, "image_size": 32, "patch_size": 2}


def saved(folder, config):
    randomized(config).save_pretrained(folder)
    return folder


def assert_parity(folder, reference=None, length=40, **settings):
    with Rig(folder, aggregated=True, **settings) as rig:
        rig.folder = reference or folder
        rig.check(rig.answer(prompt(length)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"rope_parameters": YARN}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_a_variant_has_parity(family, changes, tmp_path):
    assert_parity(saved(tmp_path, configured(family, **changes)))


@pytest.mark.parametrize(
    ("outer", "text"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("mistral3", "ministral3"),
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text_model(outer, text, tmp_path):
    inner = checkpoints.reference(tiny(text))
    tied = {"tie_word_embeddings": inner.config.tie_word_embeddings}
    parts = {"text_config": inner.config.to_dict(), "vision_config": dict(TOWER)}
    config = transformers.AutoConfig.for_model(outer, **parts, **tied)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(inner.model.state_dict())
    model.lm_head.load_state_dict(inner.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    assert_parity(tmp_path, reference=tiny(text))


def test_kimi_is_deepseek_under_another_name(tmp_path):
    config = json.loads((saved(tmp_path, configured("deepseek_v3")) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    assert_parity(tmp_path, reference=tiny("deepseek_v3"))


def test_longrope_is_short_unless_max_seq_len_asks_for_more():
    short, long = load(tiny("phi3")), load(tiny("phi3"), max_seq_len=600)
    assert short.sizes.max_seq_len == 512 and short.fingerprint.mismatch(long.fingerprint)
    assert_parity(tiny("phi3"), length=520, max_seq_len=600, max_num_tokens=256)


def test_gpt_oss_in_mxfp4_is_what_transformers_makes_of_it(tmp_path):
    config = configured("gpt_oss", hidden_size=64, intermediate_size=96)
    plain, packed = saved(tmp_path / "plain", config), saved(tmp_path / "packed", config)
    weights = load_file(plain / "model.safetensors")
    small = weights.copy()
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = small.pop(name).shape
        scales = torch.randint(121, 125, (experts, outputs, inputs // 32), dtype=torch.uint8)
        blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
        small |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(small, packed / "model.safetensors")
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(packed)
    assert_parity(packed, reference=plain, tensor_parallel=2)


def test_a_latent_cache_is_sent_once_however_many_ranks_hold_it():
    with Rig(tiny("deepseek_v3"), context={"tensor_parallel": 4}) as pair:
        pair.answer(prompt(2 * BLOCK))
        layers, dims = 3, 24 + 8
        assert pair.status("context").bytes_sent == 2 * BLOCK * layers * dims * 4


def test_a_rank_opens_each_file_once(monkeypatch):
    folder, opened, real = tiny("mixtral"), collections.Counter(), open
    monkeypatch.setattr(
        builtins, "open", lambda path, *a, **k: opened.update([path]) or real(path, *a, **k)
    )
    load(folder)
    assert {opened[path] for path in folder.glob("*.safetensors")} == {1}


def test_layers_that_share_a_cache_cannot_be_cut_into_stages():
    model = identify(tiny("gemma4_text-small")).architecture
    with pytest.raises(SetupError, match="Set pipeline_parallel_size to 1"):
        check_layout(model, WorkerSettings(pipeline_parallel=2))


def test_a_chunk_of_attention_must_be_whole_blocks():
    model = identify(tiny("llama4_text")).architecture
    check_layout(model, WorkerSettings(tokens_per_block=8))
    with pytest.raises(SetupError, match="divides its attention_chunk_size"):
        check_layout(model, WorkerSettings(tokens_per_block=12))
