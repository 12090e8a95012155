"""The models' shapes, their checkpoints, and the least work that a step of each must do."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoints import save_tokenizer
from workers.devices import gpu

Config = transformers.PretrainedConfig
DTYPE = torch.bfloat16

LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131_072,
)
# A quarter of Qwen3-30B-A3B's layers and of its vocabulary. The whole takes 61 GB.
QWEN_EXPERTS = transformers.Qwen3MoeConfig(
    vocab_size=151_936 // 4,
    hidden_size=2048,
    num_hidden_layers=48 // 4,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)


def save(config: Config, folder: Path) -> None:
    """A file for each weight, so that only a few are ever in memory."""
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()

    def save_weight(name: str) -> None:
        values = torch.ones(weights[name].shape, dtype=DTYPE, device=gpu.TORCH_DEVICE)
        if values.dim() > 1:
            values.normal_(0, values.shape[-1] ** -0.5)
        save_file({name: values.cpu()}, folder / f"{name}.safetensors")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(save_weight, weights))
    config.dtype = DTYPE
    config.save_pretrained(folder)
    save_tokenizer(folder, size=config.vocab_size)
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def layer_parameters(config: Config) -> int:
    """Those in the matrices of all the layers that one token uses."""
    rows = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    if isinstance(config, transformers.Qwen3MoeConfig):
        rows += config.num_experts + 3 * config.num_experts_per_tok * config.moe_intermediate_size
    else:
        rows += 3 * config.intermediate_size
    return config.num_hidden_layers * rows * config.hidden_size


def step_bytes(config: Config, context: int) -> int:
    """What a decode step must read: the layers, the head, and the context's keys and values."""
    state = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * context
    head = config.vocab_size * config.hidden_size
    return (layer_parameters(config) + head + state) * DTYPE.itemsize


def prefill_flops(config: Config, tokens: int) -> int:
    """Attention counts only what the causal mask leaves."""
    width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return 2 * layer_parameters(config) * tokens + 2 * width * tokens**2
