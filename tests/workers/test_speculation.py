"""With any drafter, an answer has the same tokens and the same log-probabilities as without."""

import json

import numpy as np
import pytest

from tests import checkpoints, heads
from tests.checkpoints import prompt, tiny
from tests.heads import served
from tests.rig import Rig
from workers.models.catalog import identify
from workers.settings import DecodingType, SetupError, Speculation
from workers.spec_decode.catalog import with_drafter
from workers.spec_decode.draft_lengths import DraftLengths, DraftPlan
from workers.steps import Forward, Sampled

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("always_drafts")]

LETTERS = "start: /([a-c]{2}[0-9])+/"
SAMPLINGS = [
    {},
    {"temperature": 0.7, "seed": 3, "top_p": 0.9, "n": 3, "logprobs": 2},
    {"presence_penalty": 0.3, "frequency_penalty": 0.2, "logit_bias": {9: 6.0, 7: 6.0}},
    {"temperature": 0.5, "repetition_penalty": 1.3, "grammar": LETTERS},
    {"min_tokens": 11, "stop_tokens": frozenset([5]), "logit_bias": {5: 30.0, 8: 9.0}},
]


def answers(rig):
    prompts = [heads.PROMPT, prompt(21), prompt(4) * 5, prompt(3), prompt(9)]
    asks = [rig.ask(tokens, 30, **each) for tokens, each in zip(prompts, SAMPLINGS, strict=True)]
    rig.finish()
    return [
        [(t.token, t.logprobs, t.finish) for t in ask.tokens(n)]
        for ask in asks
        for n in range(ask.job.n)
    ]


@pytest.mark.parametrize(
    ("family", "drafter", "settings"),
    [
        ("llama", "NGram", {"overlap": False, "quantization": "int8", "fp8_cache": True}),
        ("nemotron_h", "NGram", {"generation": {"pipeline_parallel": 2}, "tokens_per_block": 2}),
        ("gemma3_text", "DraftTarget", {"cache_tokens": 96, "host_cache_bytes": 1 << 20}),
        ("llama", "DraftTarget", {"tensor_parallel": 2, "max_num_tokens": 12}),
        ("deepseek_v3", "MTP", {"context": {"pipeline_parallel": 2}, "quantization": "int8"}),
        ("qwen3_next", "MTP", {"max_num_tokens": 16}),
        ("llama", "Eagle3", {"generation": {"pipeline_parallel": 2}, "graphs": None}),
        ("llama", "speculators", {"tensor_parallel": 2, "attention_dp": True}),
    ],
    ids=str,
)
def test_no_bit_of_an_answer_changes(family, drafter, settings):
    folder, speculation = served(family, drafter)
    with Rig(folder, aggregated=True, **settings) as plain:
        expected = answers(plain)
    with Rig(folder, speculation=speculation, **settings) as rig:
        assert answers(rig) == expected
        assert answers(rig) == expected  # from the blocks that the first answers cached
        status = rig.status("generation")
        assert 5 < status.accepted_tokens < status.draft_tokens - 5


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("deepseek_v3", "MTP"),
        ("glm_moe_dsa", "MTP"),
        ("qwen3_next", "MTP"),
        ("llama", "Eagle3"),
        ("llama", "speculators"),
    ],
)
def test_a_head_drafts_what_its_trainer_does_from_a_transferred_or_cached_prompt(family, kind):
    (folder, speculation), (_, draft) = served(family, kind), heads.trained(family, kind)
    stages = {"pipeline_parallel": 2, "max_num_tokens": 5}
    with Rig(folder, context=stages, speculation=speculation) as rig:
        for _ in ("cold", "cached"):
            rig.trace.clear()
            tokens = heads.PROMPT + rig.answer(heads.PROMPT, heads.ANSWER).outputs[0]
            steps = [step for step in rig.seen("generation", Forward) if step.drafts]
            assert len(steps) > 4
            for step in steps:
                known = step.starts[0] + step.counts[0] - len(step.drafts[0])
                assert step.drafts[0] == draft(tokens[:known], len(step.drafts[0]))
        status = rig.status("generation")
        assert status.accepted_tokens > 0.4 * status.draft_tokens


def test_a_model_that_drafts_for_itself_shares_its_noise_and_drafts_from_its_first_step(
    monkeypatch,
):
    monkeypatch.setattr(DraftLengths, "plan", lambda *_: DraftPlan(np.array([3]), False))
    speculation = Speculation(DecodingType.DRAFT_TARGET, 3, str(tiny("mistral")))
    with Rig(tiny("mistral"), speculation=speculation) as rig:
        rig.check(rig.answer(prompt(40), 39, temperature=1.0, top_k=50), greedy=False)
        lengths = [len(step.drafts.get(0, ())) for step in rig.seen("generation", Forward)]
        assert lengths == [1, *[3] * 9]
        assert rig.status("generation").accepted_tokens == sum(lengths)
        assert all(
            len(each.drafts[0]) == 1 for each in rig.seen("context", Sampled) if len(each.tokens)
        )


def test_a_drafter_that_does_not_suit_its_target_is_refused_with_the_reason(tmp_path):
    def refusal(family, kind, folder):
        with pytest.raises(SetupError) as error:
            with_drafter(identify(tiny(family)), kind, folder)
        return str(error.value)

    assert "has no MTP head" in refusal("llama", DecodingType.MTP, tiny("llama"))
    assert "recurrent layers" in refusal("llama", DecodingType.DRAFT_TARGET, tiny("nemotron_h"))
    assert "num_hidden_layers" in refusal("llama", DecodingType.EAGLE3, tiny("llama"))
    head = json.loads(checkpoints.configured("llama", num_hidden_layers=1).to_json_string())
    for (key, value), reason in zip(
        {
            "hidden_size": 64,
            "vocab_size": 300,
            "eagle_aux_hidden_state_layer_ids": [0, 1, 7],
        }.items(),
        ["hidden size is 64, not 48", "vocabulary is 300", "the target has 3"],
        strict=True,
    ):
        (tmp_path / "config.json").write_text(json.dumps(head | {key: value}))
        assert reason in refusal("llama", DecodingType.EAGLE3, tmp_path)
    with pytest.raises(SetupError, match="lacks the weight"):
        Rig(tiny("qwen3_next"), speculation=Speculation(DecodingType.MTP, 1))
