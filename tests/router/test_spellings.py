"""What models really write is allowed and parsed, with each family's real template."""

import functools
import json
import re

import pytest

from router.text.formats import FORMATS
from router.text.parser import Parser
from tests.checkpoints import PLAIN_TEMPLATE
from tests.router import published_templates
from tests.router.test_formats import parsed
from tests.router.test_tools import HERMES_TEMPLATE, Model

PARAMETERS = {
    "type": "object",
    "properties": {"town": {"type": "string"}, "days": {"type": "integer"}, "Note": {}},
    "required": ["town"],
    "additionalProperties": False,
}
BOTH = {"town": "Oslo", "days": 2}
ARGUMENTS = json.dumps(BOTH)
SPECIAL = re.compile(r'<\|[a-z_"]+\|?>|<[a-z_]+\|>|\[[A-Z_]+\]')
MISTRAL_V11 = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}\
{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]\
{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"""

TOWN = "<parameter=town>\nOslo\n"
DAYS = "<parameter=days>\n2\n"
CLOSE = "</parameter>\n"
END = "</function>\n</tool_call>"
QWEN_CALL = f"<function=get>\n{TOWN}{CLOSE}{DAYS}{CLOSE}{END}"
QWEN_SLIPS = [
    QWEN_CALL,
    f"<tool_call>\n<function=get>\n{TOWN}{DAYS}{CLOSE}{END}",
    f"<tool_call>\n<function=get>\n{TOWN}{CLOSE}{DAYS}{END}",
    f"<function=get>\n{TOWN}{DAYS}{END}",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def model(name):
        template = MISTRAL_V11 if name == "mistral_v11" else published_templates.source(name)
        special = sorted({*SPECIAL.findall(template), "<|constrain|>"})
        return Model(tmp_path_factory.mktemp(name), template, [], special)

    return model


def tool(name="get", strict=False):
    function = {"name": name, "description": ".", "parameters": PARAMETERS, "strict": strict}
    return {"type": "function", "function": function}


def calls_in(said):
    assert said, "the grammar forbids it"
    return [(name, json.loads(arguments)) for name, arguments in said[1]]


@pytest.mark.parametrize(
    ("strict", "choice"), [(False, "auto"), (True, "auto"), (True, "required")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("qwen3_coder", text) for text in QWEN_SLIPS),
        ("qwen3_5_think", f"I should call it.\n\n<tool_call>\n{QWEN_CALL}"),
        ("qwen2_5", f'<tool_call>{{"name":"get","arguments":{ARGUMENTS}}}</tool_call>'),
        ("mistral_v11", f"[TOOL_CALLS]get[ARGS]{ARGUMENTS}"),
        ("mistral_v11", f"[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}"),
        ("mistral_nemo", f'[TOOL_CALLS][{{"name":"get","arguments":{ARGUMENTS}}}]'),
        ("gptoss", f"<|channel|>analysis to=functions.get <|constrain|>json<|message|>{ARGUMENTS}"),
        ("gptoss", f"<|channel|>analysis to=functions.get<|message|>{ARGUMENTS}"),
        ("gptoss", f" to=functions.get<|channel|>analysis json<|message|>{ARGUMENTS}"),
        ("gemma4", '<|tool_call>call:get{days:2,town:<|"|>Oslo<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:get{town:<|"|>Oslo<|"|>,days:2}<tool_call|>'),
        ("llama3_1", f'{{"name": "get", "arguments": {ARGUMENTS}}}'),
    ],
)
def test_a_familys_own_spelling_is_a_call(model, name, text, strict, choice):
    tools = [tool(strict=strict), tool("get_more")]
    assert calls_in(model(name).say(text, tools=tools, tool_choice=choice)) == [("get", BOTH)]


@pytest.mark.parametrize("text", [*QWEN_SLIPS, f"<function=get>\n{DAYS}{TOWN}{END}"])
def test_a_slip_reads_the_same_wherever_it_is_cut(text):
    text = f"Wait.\n{text}\n{text}"
    for parts in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        _, content, calls = parsed(Parser(FORMATS["Qwen3-Coder"], {"get": PARAMETERS}), parts)
        assert content == "Wait."
        assert calls_in((content, calls)) == [("get", BOTH)] * 2


def test_a_later_call_may_lack_its_opener_too(model):
    said = model("qwen3_coder").say(f"Wait.\n{QWEN_CALL}\n{QWEN_CALL}", tools=[tool()])
    assert (said[0], calls_in(said)) == ("Wait.", [("get", BOTH)] * 2)


def test_a_slip_cannot_get_past_a_strict_schema(model):
    smuggled = f"<function=get>\n{TOWN}<parameter=other>\n1\n{CLOSE}{END}"
    after_the_last = f"<function=get>\n{TOWN}<parameter=Note>\na\n{DAYS}{CLOSE}{END}"
    for text in (smuggled, after_the_last, f"<function=get>\n{DAYS}{END}"):
        assert model("qwen3_coder").say(text, tools=[tool(strict=True)]) is None


def test_a_value_may_hold_a_closing_tag_of_other_xml(model):
    value = "<function>\n</function>\n<more/>"
    said = model("qwen3_coder").say(QWEN_CALL.replace("Oslo", value), tools=[tool()])
    assert calls_in(said) == [("get", BOTH | {"town": value})]


@pytest.mark.parametrize("options", [{}, {"response_format": {"type": "json_object"}}])
def test_harmonys_final_message_may_name_its_type(model, options):
    text = "<|channel|>final <|constrain|>json<|message|>{}"
    assert model("gptoss").say(text, **options) == ("{}", [], "stop")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", "<|channel|>commentary to=functions.tool_511 <|constrain|>json<|message|>{}"),
        ("llama3_1", '{"name": "tool_511", "parameters": {}}'),
        ("qwen3_5_think", f"So.<tool_call>\n<function=tool_511>\n{END}"),
    ],
)
def test_a_request_may_have_the_most_tools_that_are_allowed(model, name, text, choice):
    tools = [{"function": {"name": f"tool_{number}", "description": ""}} for number in range(512)]
    said = model(name).say(text, tools=tools, tool_choice=choice)
    assert calls_in(said) == [("tool_511", {})]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (HERMES_TEMPLATE, "in the Hermes format, as the chat template"),
        (PLAIN_TEMPLATE, "leaves calls out"),
        ("{{ raise_exception('No tools.') if tools }}", "refuses a call (No tools.)"),
        ("Go.{{ messages[1].tool_calls[0].function.name }}!", "in an unknown way ('probe!')"),
        ('Go.<calls>[{"name": "probe", "arguments": {"key": "v"}}]', "in an unknown way"),
        (None, "--chat-template"),
    ],
)
def test_the_log_says_which_format_was_recognized_or_why_none_was(template, words):
    assert words in published_templates.template_of(template).summary()
