"""SmolLM2 through Ray actors and UCX, with the official client."""

from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers

from disagg import download
from tests import checkpoints
from tests.checkpoints import SMOLLM
from tests.local import local
from tests.rig import Rig

pytestmark = pytest.mark.server

MESSAGES = [{"role": "user", "content": "Name three rivers, and say where each of them ends."}]
TEXT = "A heron stood in the shallows all morning, and the tide came slowly in around it. " * 6


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(download.find(SMOLLM))


@pytest.fixture(scope="module")
def server():
    with local(SMOLLM, dtype="float32") as server:
        yield server
        server.drains()
        assert not server.total("transfers_failed")


def test_a_streamed_chat_gives_transformers_greedy_tokens(server, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    model = checkpoints.reference(download.find(SMOLLM))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    expected = expected[0, len(prompt) :].tolist()
    before = server.workers()
    *chunks, last = server.openai.chat.completions.create(
        model=SMOLLM,
        messages=MESSAGES,
        max_tokens=32,
        temperature=0,
        logprobs=True,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    reported = [chunk.choices[0].logprobs.content[0].logprob for chunk in chunks]
    checkpoints.assert_matches(download.find(SMOLLM), prompt, expected, reported)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), len(expected))
    server.drains()
    context, generation = server.workers().values()
    assert context["pids"] != generation["pids"]
    assert context["tokens_computed"] - before["context-0"]["tokens_computed"] == len(prompt)
    assert generation["bytes_received"] == context["bytes_sent"] > before["context-0"]["bytes_sent"]


def test_echo_gives_the_prompts_log_probabilities(server, tokenizer):
    tokens = tokenizer(TEXT * 3)["input_ids"]
    expected = checkpoints.logprobs(download.find(SMOLLM), tokens)[
        range(len(tokens) - 1), tokens[1:]
    ]
    (choice,) = server.openai.completions.create(
        model=SMOLLM, prompt=TEXT * 3, echo=True, logprobs=1, max_tokens=0
    ).choices
    assert choice.text == TEXT * 3 == "".join(choice.logprobs.tokens)
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=2e-3)
    assert choice.logprobs.text_offset[:3] == [0, 1, 1 + len(choice.logprobs.tokens[1])]


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


def test_a_tool_is_called_whole_or_streamed_and_its_result_is_read(server):
    messages = [{"role": "user", "content": "What is the weather in Lima?"}]
    options = {"model": SMOLLM, "tools": [openai.pydantic_function_tool(Forecast)]}
    options |= {"temperature": 0, "messages": messages}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with server.openai.chat.completions.stream(**options, **forced) as stream:
        deltas = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices
    (whole,) = server.openai.chat.completions.parse(**options, **forced).choices
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        (call,) = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Forecast)
        assert call.function.arguments == "".join(delta.arguments_delta for delta in deltas)
    assert len(deltas) > 3
    messages += [whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Fog."}]
    (answer,) = server.openai.chat.completions.create(**options, max_tokens=3).choices
    assert answer.message.content


def test_a_pattern_too_costly_to_follow_ends_in_an_error_and_harms_no_worker(server):
    definition = {"type": "string", "pattern": "^x([a-z ]{1,30}){1,400}y$"}
    body = {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}
    pids = [worker["pids"] for worker in server.workers().values()]
    *_, last = server.stream(TEXT[:80], max_tokens=100, n=2, **body)
    assert "too complex to follow" in last["error"]["message"]
    server.drains()
    assert [worker["pids"] for worker in server.workers().values()] == pids


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_err_at_most_twice_as_much_as_transformers_bfloat16(tokenizer, dtype):
    folder, prompt = download.find(SMOLLM), tokenizer(TEXT)["input_ids"]
    with Rig(folder, dtype=dtype, tokens_per_block=32) as rig:
        ask = rig.answer(prompt, 24, temperature=1.0, prompt_logprobs=True)
    reported = ask.prompt_logprobs() + [token.logprobs for token in ask.tokens()]
    tokens = prompt + ask.outputs[0]
    exact, theirs = (
        checkpoints.logprobs(folder, tokens, precision)[range(len(reported)), tokens[1:]]
        for precision in (torch.float32, torch.bfloat16)
    )
    ours = torch.tensor([each.logprob for each in reported])
    print(dtype, "mean error", (ours - exact).abs().mean(), "theirs", (theirs - exact).abs().mean())
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


STORY = "Once upon a time there was a little girl who"


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bad_words": ["\u0004"]}, "has no tokens for it"),
        (
            {"structured_outputs": {"regex": "[a-z ]*[aeiou][a-z ]{200}#"}},
            "structured_outputs: the constraint proved too complex",
        ),
        (
            {"structured_outputs": {"choice": ["room 7", "room 8"]}, "bad_words": ["7", "8"]},
            "no token satisfies structured_outputs and bad_words",
        ),
        (
            {"allowed_token_ids": [9805], "bad_words": ["yes yes"], "ignore_eos": True},
            "no token satisfies allowed_token_ids and bad_words",
        ),
    ],
)
def test_a_constraint_that_cannot_be_met_is_an_error(server, fields, message, streams):
    body = {"prompt": STORY, "max_tokens": 80, "temperature": 0, "stream": streams} | fields
    response = server.http.post("/v1/completions", json=body)
    assert message in response.text and '"finish_reason":"' not in response.text
    assert streams or response.status_code == 400


def test_a_grammar_that_failed_one_request_still_serves_the_next(server):
    def ask(text):
        body = {"prompt": text, "max_tokens": 80, "temperature": 0}
        body["guided_regex"] = "[0-9]{3}|[a-z ]*[aeiou][a-z ]{200}#"
        return server.http.post("/v1/completions", json=body).status_code

    assert [ask(text) for text in (STORY, "100 + 123 = ")] == [400, 200]


def test_banned_white_space_is_in_no_token_of_the_answer(server):
    def text(**fields):
        return server.complete("a\tb\tc\td", max_tokens=6, **fields)["choices"][0]["text"]

    assert "\t" in text() and "\t" not in text(bad_words=["\t"])
