"""A whole server with a draft model: what it refuses, what it counts, and a worker's death."""

import re
import shutil

import pytest

from disagg import served
from disagg.config.merge import load
from disagg.flags import Flags
from tests.checkpoints import prompt, save_tokenizer, tiny
from tests.live import roomy, samples
from tests.local import local
from tests.network import Network
from workers.settings import SetupError


def test_a_drafter_with_another_tokenizer_or_too_few_heads_is_refused(tmp_path):
    target, drafter = (shutil.copytree(tiny("llama"), tmp_path / name) for name in "td")
    save_tokenizer(target, added=["yes"])
    save_tokenizer(drafter, added=["no"])
    config = load(Flags(target, speculative_config={"model": str(drafter)}))
    with pytest.raises(SetupError, match=r"another tokenizer.*token 259 is b'no', not b'yes'"):
        served.preprocessor(config, served.describe(config, target))
    text = (drafter / "config.json").read_text()
    (drafter / "config.json").write_text(
        re.sub(r'(_(attention|value)_heads": )\d', r"\g<1>1", text)
    )
    config = load(Flags(target, tensor_parallel_size=2, speculative_config={"model": str(drafter)}))
    with pytest.raises(SetupError, match="this drafter's heads divide only by 1"):
        served.describe(config, target)


@pytest.mark.server
def test_a_drafted_stream_outlives_its_worker_and_is_counted():
    folder, body = roomy("llama"), {"max_tokens": 1000, "ignore_eos": True}
    body |= {"temperature": 1, "seed": 4}
    with local(folder, speculative_config={"model": str(folder)}) as server:
        expected = samples(server.stream(prompt(40), **body))
        decoder = server.workers()["generation-0"]
        assert decoder["accepted_tokens"] == decoder["draft_tokens"] > 0
        assert re.search(r"accepted_tokens_total{.*} [1-9]", server.http.get("/metrics").text)
        Network(server.cluster).kill_in_mid_answer("generation-0")
        assert samples(server.stream(prompt(40), **body)) == expected
        assert server.cluster.dispatcher.recoveries == 1
