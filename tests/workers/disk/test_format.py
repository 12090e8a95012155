"""Every release must read `stored/`, which the first release with a disk tier wrote.

Never write it again. If a change makes it a miss, users lose their stores, so either keep the old
keys and bytes, or give the format a new version and read both.
"""

import json
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from router.api.service import _cache_salt
from router.settings import Tenant
from tests.checkpoints import FAMILIES, configured
from tests.rig import Rig
from transceiver.layout import Shard
from transceiver.messages import Fingerprint
from workers.checksum import checksum
from workers.models.catalog import describe
from workers.protocol import Tier, root_key
from workers.version import version_of

STORED = Path(__file__).with_name("stored")
ROOT_KEYS = json.loads(Path(__file__).with_name("root_keys.json").read_text())
QUANTIZED = Path(__file__).parents[2] / "quantized" / "ct-w8a16"
QUANTIZED_MODEL = "12949ec3aa12ea82"  # its folder
PROMPT = list(range(40, 60))


def test_the_files_are_as_the_manual_describes_them():
    paths = list(STORED.glob(f"disagg-kv-v1/{QUANTIZED_MODEL}/*/*"))
    assert len(paths) == 2
    for path in paths:
        content = path.read_bytes()
        name = bytes.fromhex(path.name)
        magic, version, group, key, cells, size = struct.unpack_from("<8sII16sQQ", content)
        assert (magic, version, key + bytes([group])) == (b"DISAGGKV", 1, name)
        assert path.parent.name == path.name[:2]
        assert len(content) == 48 + 8 * cells + size
        seed = checksum(np.frombuffer(bytearray(name), np.uint8))
        data = np.frombuffer(bytearray(content[-size:]), np.uint8).reshape(cells, -1)
        expected = [checksum(cell, (seed + number) % 2**64) for number, cell in enumerate(data)]
        assert list(struct.unpack_from(f"<{cells}Q", content, 48)) == expected


def checkpoint(name, folder):
    """`models/` has a config and its weights' shapes. `RandomState`'s numbers never change."""
    if name == "quantized":
        return QUANTIZED
    model = json.loads((STORED.with_name("models") / f"{name}.json").read_text())
    rng = np.random.RandomState(0)
    weights = {}
    for weight, shape in model["shapes"].items():
        mean = 1 if len(shape) == 1 else 0
        weights[weight] = rng.uniform(mean - 0.25, mean + 0.25, shape).astype(np.float32)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model["config"]))
    return folder


@pytest.mark.server
@pytest.mark.parametrize("name", ["quantized", "latent", "mamba", "delta_net"])
def test_a_worker_loads_them_and_answers_as_it_would_without(name, tmp_path):
    """If the order of the values in a cell changes, old files still hit, and give wrong answers."""
    store = shutil.copytree(STORED, tmp_path / "store")
    with Rig(checkpoint(name, tmp_path), aggregated=True, disk_cache_path=str(store)) as rig:
        loaded = rig.answer(PROMPT).tokens()
        computed = rig.answer(PROMPT, prompt_logprobs=True).tokens()
    assert (loaded[0].hits[Tier.DISK], computed[0].cached_tokens) == (16, 0)
    assert [each.token for each in loaded] == [each.token for each in computed]
    logprobs = [[each.logprobs.logprob for each in answer] for answer in (loaded, computed)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def root_of(family, **changes):
    """With no weights, so that only the model's description decides it."""
    architecture = describe(configured(family, **changes))
    groups = architecture.layout(2, 32, Shard()).groups
    fingerprint = Fingerprint(0, "bfloat16", None, "auto", 32, version_of([architecture]), groups)
    return root_key(fingerprint, b"").hex()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_keys(family):
    """They change if a class or a field of its description is renamed. Add a new family's."""
    assert root_of(family) == ROOT_KEYS[family]


def test_a_key_does_not_depend_on_how_a_cpu_rounds_ropes_frequencies(monkeypatch):
    def rounded_up(config, layer_type, real=ROPE_INIT_FUNCTIONS["llama3"]):
        frequencies, gain = real(config, layer_type=layer_type)
        return frequencies.nextafter(2 * frequencies), gain

    before = root_of("llama")
    monkeypatch.setitem(ROPE_INIT_FUNCTIONS, "llama3", rounded_up)
    assert root_of("llama") == before


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gpt_oss", "deepseek_v3"])
def test_a_key_depends_on_every_number_that_ropes_frequencies_do(family):
    usual = configured(family).rope_parameters
    for key in usual.keys() - {"type", "rope_type", "partial_rotary_factor"}:
        changed = usual | {key: (np.array(usual[key]) + 1).tolist()}
        if configured(family, rope_parameters=changed).rope_parameters != usual:
            assert root_of(family, rope_parameters=changed) != root_of(family), key


def test_a_tenant_keeps_its_salt():
    def salt(tenant, given=None):
        return _cache_salt(tenant, SimpleNamespace(params=SimpleNamespace(cache_salt=given))).hex()

    assert salt(Tenant()) == "591555de9285985424791c47cfcf6b8a"
    assert salt(Tenant("chat"), "user 7") == "f8c7c65f958fa06b2d07a1786ec5832d"
    assert salt(Tenant(private_cache=False)) == ""
