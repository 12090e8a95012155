"""Which steps may skip the hidden states that no token is drawn from."""

import pytest

from tests.workers.scheduler.driver import Driver
from workers.protocol import Request, Sampling, Standing
from workers.settings import DecodingType, Speculation


@pytest.mark.parametrize("kind", DecodingType)
def test_a_draft_head_reads_every_hidden_state_of_a_prompt(kind):
    driver = Driver(speculation=Speculation(kind, 2))
    driver.submit(8)
    is_head = kind in (DecodingType.MTP, DecodingType.EAGLE3)
    assert driver.launch().forward.reads_only_ends != is_head


def test_so_do_the_logprobs_of_any_prompt_in_the_step():
    driver = Driver()
    driver.submit(4)
    sampling = Sampling(9, logprobs=0, prompt_logprobs=True)
    driver.scheduler.submit(Request("r/a.9", [1] * 4, 4, sampling, standing=Standing(9)))
    step = driver.launch()
    assert len(step.rows) == 2 and not step.forward.reads_only_ends
