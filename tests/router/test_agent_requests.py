"""What today's agents put in a request reaches the prompt and the grammar."""

import functools
import json

import pytest

from router.api.responses.schema import CreateResponse
from router.errors import ApiError
from router.settings import Limits
from tests.router import published_templates
from tests.router.test_apis import FUNCTION, IMAGE, TOOL, message, response
from tests.router.test_spellings import SPECIAL
from tests.router.test_tools import DIG, HELLO, HERMES_TEMPLATE, Model, chat

TEMPLATE = "{{ reasoning_effort }}{{ documents }}" + HERMES_TEMPLATE
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "find"}]}
FIND = {"name": "find", "input_schema": {"type": "object"}}
DEFERRED = TOOL | {"description": "Digs deep.", "defer_loading": True}
SEARCH = {"type": "tool_search", "execution": "client"}
ANSWER = {"role": "assistant", "content": "Yes."}
PATCH_GRAMMAR = r"""
start: "*** Begin" LF line+ "*** End" LF?
line: "+" /(.*)/ LF
%import common.LF
"""
PATCH = '*** Begin\n+print("a\\n")\n+\n*** End\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("agents"), TEMPLATE)


@pytest.fixture
def text(model):
    return lambda api, **body: model.prepare(api, **body)[1].prompt.text


def result(*blocks, **more):
    block = {"type": "tool_result", "tool_use_id": "1", "content": blocks} | more
    return [*HELLO, USE, {"role": "user", "content": [block]}]


def system(*blocks, **more):
    return {"role": "system", "content": blocks} | more


def test_the_model_is_told_that_a_call_failed(text):
    assert "failed" in text(message, messages=result("No.", is_error=True))
    assert "failed" not in text(message, messages=result("No.", is_error=False))


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (message, {"messages": result(*IMAGE)}),
        (message, {"messages": [{"role": "user", "content": [*IMAGE, "Look."]}], "tools": [FIND]}),
        (message, {"messages": result({"type": "document", "source": {"type": "base64"}})}),
        (message, {"messages": result({"type": "not_yet_invented"})}),
        (response, {"input": [*HELLO, {"type": "function_call_output", "output": IMAGE}]}),
        (response, {"input": [{"content": IMAGE}, *HELLO]}),
        (chat, {"messages": [*HELLO, {"role": "tool", "content": IMAGE}]}),
        (chat, {"messages": [{"role": "tool"}, {"role": "user", "content": IMAGE}]}),
        (chat, {"messages": [{"role": "user", "content": IMAGE}, ANSWER, *HELLO]}),
    ],
)
def test_an_image_does_not_end_a_conversation(text, api, body):
    assert "was left out" in text(api, **body)


def test_search_results_and_text_documents_are_read(text):
    found = {"type": "search_result", "title": "Tides", "source": "a.org", "content": ["Twice."]}
    document = {"type": "document", "source": {"type": "text", "data": "Ebb."}}
    written = text(message, messages=result(found, document))
    assert "Tides (a.org)\nTwice.\nEbb." in written


@pytest.mark.parametrize(
    "loading",
    [
        result({"type": "tool_reference", "tool_name": "dig"}),
        [
            *HELLO,
            system({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "dig"}}),
        ],
    ],
)
def test_a_deferred_tool_is_shown_where_it_is_loaded_and_can_then_be_called(model, text, loading):
    before = text(message, tools=[FIND, DEFERRED])
    after = text(message, tools=[FIND, DEFERRED], messages=loading)
    assert after.startswith(before)
    assert ("Digs deep." in before, "Digs deep." in after) == (False, True)
    assert model.say(DIG, api=message, tools=[FIND, DEFERRED]) is None
    assert model.say(DIG, api=message, tools=[FIND, DEFERRED], messages=loading)


def test_a_tool_may_be_defined_and_removed_in_a_message(model):
    defined = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "dig"}}
    say = functools.partial(model.say, DIG, api=message, tools=[FIND])
    assert say(messages=[*HELLO, system(defined)])
    assert say(messages=[*HELLO, system(defined), system(removed)]) is None


def test_a_tool_that_is_loaded_many_times_is_described_once(text):
    found = [{"type": "tool_reference", "tool_name": "dig"}] * 3
    assert text(message, tools=[FIND, DEFERRED], messages=result(*found)).count("Digs deep.") == 1


def test_deferred_tools_that_the_client_cannot_search_for_are_shown(text):
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert "Digs deep." in text(message, tools=[hosted, FIND, DEFERRED])
    assert "Digs deep." in text(message, tools=[DEFERRED])
    deferred = FUNCTION | {"defer_loading": True}
    assert '"dig"' in text(response, tools=[{"type": "tool_search"}, deferred])
    assert '"dig"' not in text(response, tools=[SEARCH, deferred])


@pytest.mark.parametrize("kind", ["tool_search_output", "additional_tools"])
def test_a_responses_later_tools_keep_the_prefix_and_can_be_called(model, text, kind):
    body = {"tools": [SEARCH], "input": [*HELLO, {"type": kind, "tools": [FUNCTION]}]}
    assert text(response, **body).startswith(text(response, tools=[SEARCH], input=HELLO))
    assert model.say(DIG, api=response, **body)


def test_tools_that_come_as_the_first_item_are_listed_at_the_top(text):
    first = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    assert text(response, input=[first, *HELLO]) == text(response, input=HELLO, tools=[FUNCTION])


def test_an_agents_message_reaches_the_prompt(text):
    parts = [{"type": "input_text", "text": "A"}, {"type": "encrypted_content"}]
    parts[1]["encrypted_content"] = "B"
    item = {"type": "agent_message", "author": "lead", "recipient": "aide", "content": parts}
    assert "lead to the agent aide:\nA\nB" in text(response, input=[item])


def test_web_search_and_unknown_fields_change_nothing_and_are_logged_once(text, caplog):
    search = {"type": "web_search", "external_web_access": True}
    assert text(response, tools=[FUNCTION, search], novel=1) == text(response, tools=[FUNCTION])
    hints = {"safeguards": {}, "speed": "fast", "inference_geo": "us", "novel": 2}
    hints |= {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}
    hints |= {"thinking": {"type": "between_tools", "block_binding": {}}}
    assert text(message, **hints) == text(message, thinking={"type": "adaptive"})
    assert caplog.text.count("'novel'") == 1


def test_a_system_message_may_be_cleared_or_change_the_effort(text):
    note = system("Hurry.", clear_at="next_user_message")
    assert "Hurry." in text(message, messages=[*HELLO, note])
    assert "Hurry." not in text(message, messages=[*HELLO, note, ANSWER, *HELLO])
    change = {"role": "system", "output_config": {"effort": "low"}}
    thinks = functools.partial(text, message, thinking={"type": "adaptive"})
    changed = thinks(messages=[*HELLO, change], output_config={"effort": "high"})
    assert changed == thinks(output_config={"effort": "low"})


def test_text_in_one_block_with_the_billing_line_is_kept(text):
    joined = "x-anthropic-billing-header: 1\nBe brief."
    assert text(message, system=joined) == text(message, system="Be brief.")


def test_a_response_repeats_every_field_of_its_schemas_format():
    given = {"type": "json_schema", "name": "verdict", "schema": {"type": "object"}}
    body = CreateResponse.parse(json.dumps({"text": {"format": given}}).encode())
    repeated = body.repeated_fields()["text"]
    assert repeated == {"format": given | {"description": "", "strict": False}}


def test_documents_reach_the_template(text):
    assert "Tides" in text(chat, documents=[{"title": "Tides", "text": "Twice."}])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "patch", "arguments": {"input": QUOTED}}\n</tool_call>'),
        ("gemma4", '<|tool_call>call:patch{input:<|"|>TEXT<|"|>}<tool_call|>'),
        ("lfm2_2_5_v3", "<|tool_call_start|>[patch(input=QUOTED)]<|tool_call_end|>"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=patch>\n<parameter=input>\nTEXT\n</parameter>\n</function>\n"
            "</tool_call>",
        ),
    ],
)
def test_a_custom_tools_grammar_is_enforced_in_each_syntax(tmp_path, name, call):
    template = published_templates.source(name)
    model = Model(tmp_path, template, [], sorted(set(SPECIAL.findall(template))))
    grammar = {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR}
    tool = {"type": "custom", "name": "patch"}

    def said(patch, tool):
        written = call.replace("QUOTED", json.dumps(patch)).replace("TEXT", patch)
        said = model.say(written, api=response, tools=[tool], tool_choice="required")
        return said and json.loads(said[1][0][1])["input"]

    for patch in (PATCH, PATCH.rstrip()):
        assert said(patch, tool | {"format": grammar}) == patch
    assert said("Anything", tool | {"format": grammar}) is None
    assert said("Anything", tool) == "Anything"


@pytest.mark.parametrize("is_one_task", [False, True])
def test_truncation_drops_the_oldest_turns_and_seldom_moves_its_cut(model, is_one_task):
    def prompt(items, **body):
        request = response(instructions="Be brief.", input=items, max_output_tokens=100, **body)
        return model.preprocessor.prepare(request, Limits(2000, 1999))[0].prompt.text

    items = [{"role": "user", "content": "The task."}]
    prompts = [prompt(items)]
    for number in range(40):
        said = f"Turn {number}." * 10
        if is_one_task:
            items += [{"type": "function_call", "name": "dig"}]
            items += [{"type": "function_call_output", "output": said}]
        else:
            items += [ANSWER, {"role": "user", "content": said}]
        prompts.append(prompt(items, truncation="auto"))
        assert "Be brief." in prompts[-1] and said in prompts[-1]
    assert ("The task." in prompts[-1]) == is_one_task
    assert sum(map(str.startswith, prompts[1:], prompts)) >= 30
    with pytest.raises(ApiError, match="too long"):
        prompt(items)
