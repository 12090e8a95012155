"""Each family through real pairs of actors."""

import pytest

from tests.checkpoints import FAMILIES, prompt, tiny
from tests.live import live


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_checkpoint_has_parity_in_both_modes(family):
    config = {"kv_cache_config": {"tokens_per_block": 8}, "max_num_tokens": 32}
    for mode in ("async", "sync"):
        with live(tiny(family), config=config, transfer=mode) as server:
            server.check(prompt(70))
            server.check(prompt(70) + prompt(9))
            server.drains()
            assert server.total("bytes_received") > 0 == server.total("transfers_failed")
