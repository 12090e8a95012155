"""Any conversation fits any family's real template. `benchmarks.templates` tries all of them."""

import re

import pytest

from router.conversation import Tool
from tests.router import published_templates as published
from tests.router.published_templates import DIG, prompt, template, turns_of
from tests.router.test_tools import HERMES_TEMPLATE

FAMILIES = """
    deepseek_r1_distill deepseekv3 gemma gemma3 gemma4 glm4moe gptoss llama3_1 mistral_medium_3_5
    mistral_nemo qwen3 qwen3_5_think smolvlm
    """.split()


@pytest.mark.parametrize("name", FAMILIES)
def test_no_conversation_is_refused_and_no_text_is_lost(name):
    for seed in range(60):
        words = published.random_words(seed)
        tools = [DIG] if seed % 3 else []
        assert not published.lost_texts(template(name), words, tools), words


@pytest.mark.parametrize("name", FAMILIES)
def test_what_is_said_stays_in_its_order(name):
    words = "system system user user system assistant system user call result system user"
    said = published.TEXT.findall(prompt(template(name), turns_of(words)))
    assert said == [f"Said{number}." for number in range(len(words.split()))]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("agent", published.AGENTS)
def test_fifty_requests_find_their_earlier_turns_cached(name, agent):
    assert published.cached_share(template(name), agent) >= 0.95


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("gemma", "smolvlm")])
def test_a_conversation_that_suits_the_template_is_left_alone(name):
    turns = turns_of("system user assistant user")
    as_sent = [{"role": turn.role, "content": turn.content} for turn in turns]
    turns[2] = type(turns[2])(role="assistant", content=turns[2].content)
    expected = template(name).apply(as_sent, [], {"add_generation_prompt": True})
    assert prompt(template(name), turns, tools=[]) == expected


def test_a_late_system_turn_stays_one_where_the_template_can_write_it():
    assert "<|im_start|>system\nSaid2." in prompt(template("qwen3"), turns_of("system user system"))


def test_a_reminder_after_a_result_does_not_cost_the_thinking_of_earlier_calls():
    assert "Hm, so." in prompt(template("qwen3_5_think"), turns_of("user call result system"))


def test_two_answers_that_are_joined_keep_both_their_thoughts():
    takes_turns = published.template_of(
        "{% for m in messages %}"
        "{{ raise_exception('Take turns.') if not loop.first and m.role == loop.previtem.role }}"
        "{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    )
    assert prompt(takes_turns, turns_of("user assistant assistant user"), []).count("Hm, so.") == 2


def test_calls_that_go_one_by_one_are_each_followed_by_their_own_result():
    asked, calls, first, second = turns_of("user calls result result")
    said = published.TEXT.findall(prompt(template("gptoss"), [asked, calls, second, first]))
    assert said == ["Said0.", "Said1.", "Said3.", "Said2.", "Said4."]


def test_a_tool_that_the_template_fails_on_is_listed_as_text():
    fussy = "{% for t in tools or [] %}{{ t.function.parameters.type + '' }}{% endfor %}"
    listing = {"function": {"name": "odd", "parameters": {"type": ["object"]}}}
    odd = Tool(name="odd", parameters={}, strict=False, listing=listing)
    assert '"odd"' in prompt(
        published.template_of(fussy + HERMES_TEMPLATE), turns_of("user"), [odd]
    )


@pytest.mark.parametrize(
    ("name", "asked", "written"),
    [
        ("qwen3_8", "high", "set to xhigh"),
        ("qwen3_8", "minimal", "set to low"),
        ("qwen3_8", "none", r"</think>\s*$"),
        ("mistral_medium_3_5", "low", '"high"'),
        ("mistral_medium_3_5", "", '"high"'),
        ("mistral_medium_3_5", "none", '"none"'),
        ("gptoss", "none", "Reasoning: low"),
        ("gptoss", "max", "Reasoning: high"),
        ("glm5_3", "medium", "Effort: High"),
        ("glm5_3", "max", "Effort: Max"),
        ("qwen3_5_think", "minimal", r"<think>\s*$"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, asked, written):
    assert re.search(written, prompt(template(name), turns_of("user"), reasoning_effort=asked))


def test_a_template_that_needs_a_requests_variable_is_given_the_turns_as_they_are():
    needy = published.template_of("{{ tone + '' }}" + HERMES_TEMPLATE)
    written = prompt(needy, turns_of("system user"), [], template_kwargs={"tone": "Dry."})
    assert written == "Dry.<s>system: Said0.</s><s>user: Said1.</s>"
