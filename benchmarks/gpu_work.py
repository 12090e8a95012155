"""How the CUDA kernels divide their work on an H100, counted with no GPU.

Triton's interpreter makes the real work lists. Nothing else is computed, and nothing is timed.
"""

import itertools
import os
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch
from triton.runtime.jit import KernelInterface

from workers.gating import SILU, Routing
from workers.kernels import LatentHeads, Pages, Spans, cuda
from workers.kernels.cuda import attention, attention_kernel, latent_attention, work_list
from workers.kernels.cuda.attention_kernel import AttentionCall, AttentionTile
from workers.quantization.matrices import Matrix

MULTIPROCESSORS = 132
_BLOCK_TOKENS = 32


def _new(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16)


def _call(positions: list[range], heads: int, pages: Pages) -> AttentionCall:
    starts = [0, *itertools.accumulate(map(len, positions))]
    blocks = -(-max(each.stop for each in positions) // _BLOCK_TOKENS)
    spans = Spans(
        starts=torch.tensor(starts).int(),
        positions=torch.tensor([*itertools.chain(*positions)]).int(),
        block_tables=torch.zeros(len(positions), blocks).int(),
        drafted=torch.zeros(len(positions)).int(),
    )
    queries = _new(starts[-1], heads, pages.values.shape[3])
    return AttentionCall(queries, pages, spans, 1.0, None, None)


def _llama(positions: list[range]) -> AttentionCall:
    keys, values = _new(2, 1, 8, _BLOCK_TOKENS, 128)
    return _call(positions, 32, Pages(keys.mT, values))


def keys_of_programs(call: AttentionCall, tile: AttentionTile, lengths: range) -> list[float]:
    with mock.patch.object(attention_kernel, "multiprocessors", lambda _: MULTIPROCESSORS):
        division = attention_kernel.divide(call, tile, lengths)
    items = work_list.work_list(call.spans, division).items
    items = items[items[:, work_list.TOKENS.value] > 0]
    seen = items[:, work_list.POSITION.value] + items[:, work_list.TOKENS.value]
    groups = call.queries.shape[1] // tile.group(call.sharing)
    return (seen / items[:, work_list.SPLITS.value]).tolist() * groups


def busiest_program() -> float:
    """Its keys over the mean's, with one stream of 100,000 tokens among 63 of 1,000."""
    call = _llama([range(99_999, 100_000)] + [range(999, 1000)] * 63)
    tiles = attention.decode_tiles(call)
    every = [keys_of_programs(call, tile, attention.DECODES) for tile in tiles]
    return max(max(keys) * len(keys) / sum(keys) for keys in every)


def programs_for_a_draft() -> int:
    """For 4 drafted tokens after 32,000."""
    call = _llama([range(32_000, 32_005)])
    tiles = attention.prefill_tiles(call)
    return min(len(keys_of_programs(call, tile, attention.PREFILLS)) for tile in tiles)


def latent_arithmetic(tokens: int) -> float:
    """Of DeepSeek-V3's attention over a prompt in one step, as a share of the absorbed form's."""
    latents = _new(1, 1, _BLOCK_TOKENS, 576)
    call = _call([range(tokens)], 16, Pages(latents.mT, latents, key_only=64))
    heads = LatentHeads(
        Matrix(_new(16, 512, 128), 512, None), Matrix(_new(16, 128, 512), 128, None)
    )
    placement = latent_attention.place(call.spans, len(latent_attention.new_workspace(call, heads)))
    if not placement.is_expanded.all():
        return 1.0
    # These count one head's multiplications. A pair of tokens takes a key's dims and a value's.
    pairs = tokens * (tokens + 1) // 2
    absorbed = pairs * (576 + 512)
    expanded = pairs * (192 + 128)
    expanding = tokens * 512 * (128 + 128)  # from each latent vector to a key and a value
    return (expanded + expanding) / absorbed


def routing_launches() -> int:
    """Of a layer of Qwen3-30B-A3B, from its router's product up to its first expert's."""
    launched: list[str] = []

    def launcher(kernel: Any, grid: object) -> Any:
        return lambda *arguments, **options: launched.append(kernel.fn.__name__)

    x = _new(1, 2048)
    up = Matrix(_new(128, 1536, 2048), 1536, None)
    down = Matrix(_new(128, 2048, 768), 2048, None)
    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        logits = cuda.linear(x, Matrix(_new(128, 2048), 128, None), invariant=True)
        cuda.mix_experts(x, *cuda.route(logits, Routing(8), None), up, down, SILU)
    return launched.index("_multiply_runs")


def main() -> None:
    print(f"keys of the busiest attention program, over the mean's: {busiest_program():.2f}")
    print(f"programs for a draft at 32,000 tokens: {programs_for_a_draft()}")
    for tokens in (2048, 8192):
        share = latent_arithmetic(tokens)
        print(f"MLA's arithmetic for a prompt of {tokens:,}, over the absorbed form's: {share:.2f}")
    print(f"launches to route a layer's experts: {routing_launches()}")


if __name__ == "__main__":
    main()
