"""Tools and schemas, from a request's body to its grammar, and from the model's text to calls."""

import json
import random

import numpy as np
import pydantic
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from router.api.completions import schema
from router.api.completions.choices import ChoiceWriter, ReplyOptions
from router.errors import ApiError
from router.events import Text, ToolCallStart
from router.request import SamplingDefaults
from router.settings import Limits
from router.text.formats import HERMES, LLAMA3
from router.text.output_processor import OutputProcessor
from router.text.parser import Parser
from router.text.preprocessor import Preprocessor, with_final_rules
from router.text.tokenizer import Tokenizer
from tests.checkpoints import EOS, PLAIN_TEMPLATE, VOCABULARY, save_tokenizer
from workers.protocol import Finish, Logprobs, Token
from workers.runner.masks import MaskedOutput, RulesCompiler, Unsatisfiable

WIDTH = VOCABULARY + 20
HERMES_TEMPLATE = """{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: \
{{ m.content }}{% for c in m.tool_calls %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor %}"""
LLAMA_TEMPLATE = """{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: \
{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}\
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}\
{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"""
MARKS = ["<tool_call>", "</tool_call>"]
MODELS = {
    "plain": (PLAIN_TEMPLATE, [], []),
    "qwen": (HERMES_TEMPLATE, [*MARKS, "<think>", "</think>"], []),
    "hermes": (HERMES_TEMPLATE, [], MARKS),
    "llama": (LLAMA_TEMPLATE, [], ["<|python_tag|>"]),
}

SIZE = {"type": "object", "properties": {"size": {"enum": [1, "}\\"]}}, "required": ["size"]}
SIZE |= {"additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "dig", "parameters": SIZE, "strict": True}},
    {"type": "function", "function": {"name": "dig.up"}},
]
NAMED = {"type": "function", "function": {"name": "dig.up"}}
DIG = '<tool_call>\n{"name": "dig", "arguments": {"size": 1}}\n</tool_call>'
LLAMA_DIG = '{"name": "dig", "parameters": {"size": 1}}'
DUG = ("dig", '{"size": 1}')
HELLO = [{"role": "user", "content": "Hello"}]


def chat(**body):
    return schema.Chat.parse(json.dumps({"messages": HELLO} | body).encode()).to_request()


class Model:
    """The router's preprocessor and a worker's masks, with the test in place of the weights."""

    def __init__(self, folder, *tokenizer):
        save_tokenizer(folder, *tokenizer)
        self.folder = folder
        self.tokenizer = Tokenizer(folder)
        self.compiler = RulesCompiler(self.tokenizer.vocabulary, WIDTH)
        self.preprocessor = Preprocessor(self.tokenizer, SamplingDefaults(), WIDTH)

    def prepare(self, api=chat, **body):
        request = api(**body)
        (prepared,) = self.preprocessor.prepare(request, Limits(1 << 17, (1 << 17) - 1))
        grammar = prepared.constraint and self.tokenizer.grammars.write(prepared.constraint)
        (prepared,) = with_final_rules([prepared], grammar, b"")
        return request, prepared

    def allowed(self, prepared, output):
        rules = self.compiler.compile(prepared.sampling.rules)
        try:
            mask = MaskedOutput(rules, prepared.sampling.min_tokens, output).mask()
        except Unsatisfiable:
            return []
        return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()

    def say(self, text, **body):
        """The message, or None if the grammar forbids the text."""
        body, prepared = self.prepare(**body)
        output = [*self.tokenizer.encode(text, False).tokens, EOS]
        if all(token in self.allowed(prepared, output[:at]) for at, token in enumerate(output)):
            return self.read(body, prepared, output)

    def read(self, request, prepared, output):
        processor, events = OutputProcessor(request, prepared, self.tokenizer), []
        for at, token in enumerate(output):
            if not processor.is_finished:
                events += processor.add(
                    Token("r", 0, at, token, Finish.STOP if token == EOS else None)
                )
        writer = ChoiceWriter(request, ReplyOptions(is_chat=True), self.tokenizer)
        writer.add(events)
        message = (choice := writer.take(0))["message"]
        calls = [tuple(call["function"].values()) for call in message.get("tool_calls", [])]
        self.reasoning = message.get("reasoning_content")
        return message["content"], calls, choice["finish_reason"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: Model(tmp_path_factory.mktemp(name), *made) for name, made in MODELS.items()}


def formatted(definition, strict=True):
    given = {"name": "x", "schema": definition, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": given}}


@pytest.mark.parametrize("name", ["plain", "qwen", "hermes"])
@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, ("", [], "stop")),
        ("a < b <tool\n", {}, ("a < b <tool\n", [], "stop")),
        (f"Wait.\n{DIG}\n{DIG}", {}, ("Wait.", [DUG, DUG], "tool_calls")),
        (DIG, {"parallel_tool_calls": False}, (None, [DUG], "tool_calls")),
        (f"{DIG}\n{DIG}", {"parallel_tool_calls": False}, None),
        (DIG.replace("1", "2"), {}, None),
        (DIG.replace("dig", "fly"), {}, None),
        (DIG.replace("dig", "dig.up"), {}, (None, [("dig.up", DUG[1])], "tool_calls")),
        ("No.", {"tool_choice": "required"}, None),
        (DIG, {"tool_choice": NAMED}, None),
        (DIG, formatted(SIZE), (None, [DUG], "tool_calls")),
        (DUG[1], formatted(SIZE), (DUG[1], [], "stop")),
        ("No.", formatted(SIZE), None),
        (DIG, {"stop": "\n", "tool_choice": "required"}, ("", [], "stop")),
        (DIG, {"stop": "ize"}, (None, [("dig", '{"s')], "stop")),
    ],
)
def test_hermes_calls(models, name, text, options, expected):
    assert models[name].say(text, tools=TOOLS, **options) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LLAMA_DIG.replace(": ", ":", 2).replace(", ", ",\n  "), (None, [DUG], "tool_calls")),
        (LLAMA_DIG, (None, [DUG], "tool_calls")),
        ("<|python_tag|>" + LLAMA_DIG, (None, [DUG], "tool_calls")),
        ('{"type": "function", ' + LLAMA_DIG[1:], (None, [DUG], "tool_calls")),
        ('{"name": "Ada"}', ('{"name": "Ada"}', [], "stop")),
        (f"Say {LLAMA_DIG}", (f"Say {LLAMA_DIG}", [], "stop")),
        (LLAMA_DIG.replace("1", "2"), None),
        (f"{LLAMA_DIG}\n{LLAMA_DIG}", None),
    ],
)
def test_llama_calls(models, text, expected):
    assert models["llama"].say(text, tools=TOOLS) == expected


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("choice", ["required", NAMED])
def test_whatever_a_model_samples_when_it_must_call_is_a_valid_call(models, name, choice):
    model, rng = models[name], random.Random(0)
    body, prepared = model.prepare(tools=TOOLS, tool_choice=choice)
    valid = {"dig": [{"size": 1}, {"size": "}\\"}], "dig.up": [{}]}
    for _ in range(5):
        output = []
        while EOS not in output:
            output.append(rng.choice(model.allowed(prepared, output)))
        content, calls, finish = model.read(body, prepared, output)
        assert (content, finish) == (None, "tool_calls")
        assert all(json.loads(arguments) in valid[called] for called, arguments in calls)
        assert choice == "required" or [called for called, _ in calls] == ["dig.up"]


FRAGMENTS = [DIG, DIG[:45], LLAMA_DIG, LLAMA_DIG[:30], "<tool_call>", *'{}"\\ \n<a']


@given(st.sampled_from([HERMES, LLAMA3]), st.lists(st.sampled_from(FRAGMENTS)), st.data())
def test_deltas_add_up_to_the_whole_answer_however_the_text_is_cut(form, fragments, data):
    text = "".join(fragments)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    content, calls = parsed(form, [text])
    for edges in (cuts, list(range(len(text)))):
        parts = [text[start:stop] for start, stop in zip([0, *edges], [*edges, None], strict=True)]
        assert parsed(form, parts) == (content, calls)
    assert calls or content == text


def parsed(form, parts):
    parser, content, calls = Parser(form, {"dig": SIZE, "dig.up": {}}), "", []
    for number, part in enumerate(parts, 1):
        for event in parser.add(part, last=number == len(parts)):
            if isinstance(event, Text):
                content += event.text
            elif isinstance(event, ToolCallStart):
                calls.append([event.name, ""])
            else:
                calls[event.index][1] += event.text
    return content, calls


@pytest.mark.parametrize("name", MODELS)
def test_a_call_sent_back_reads_as_the_model_wrote_it(models, name):
    call = {"id": "1", "index": 0, "function": {"name": "dig", "arguments": DUG[1], "parsed": 1}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Hi", "tool_calls": [], "refusal": None},
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "a bone"}]},
    ]
    text = models[name].prepare(messages=messages, tools=TOOLS)[1].prompt.text
    assert f"assistant: {LLAMA_DIG if name == 'llama' else DIG}</s>" in text
    assert all(said in text for said in ("Be brief.", "Hi", "a bone", '"dig.up"', json.dumps(SIZE)))
    assert ("at your disposal" in text) == (name == "plain")
    _, prepared = models[name].prepare(messages=messages, tools=TOOLS, tool_choice="none")
    assert "dig.up" not in prepared.prompt.text and prepared.sampling.rules.grammar is None


def test_only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced(models):
    model, unique = models["qwen"], {"type": "array", "uniqueItems": True}
    assert model.say("[1]", **formatted(unique, strict=False)) == ("[1]", [], "stop")
    with pytest.raises(ApiError, match="uniqueItems") as refusal:
        model.prepare(**formatted(unique))
    assert "%json" not in str(refusal.value)
    function = {"name": "dig", "parameters": {"properties": {"a": {"pattern": "(?=a)"}}}}
    assert model.say(DIG, tools=[{"function": function}], tool_choice="required")[1] == [DUG]
    with pytest.raises(ApiError, match="look-around"):
        model.prepare(tools=[{"function": function | {"strict": True}}])


def test_a_tool_that_cannot_be_enforced_costs_the_others_nothing(models):
    odd = {"name": "odd", "parameters": {"properties": {"a": {"$ref": "#nowhere"}}}}
    functions = [{"name": "other"}, odd, {"name": "dig", "parameters": SIZE}]
    options = {"tools": [{"function": each} for each in functions], "tool_choice": "required"}
    assert models["qwen"].say(DIG, **options) and not models["qwen"].say(
        DIG.replace("1", "2"), **options
    )
    assert models["qwen"].say(DIG.replace("dig", "odd"), **options)


def test_a_call_that_was_cut_short_may_be_sent_back(models):
    call = {"id": "1", "function": {"name": "dig", "arguments": '{"si'}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]
    for model in models.values():
        assert '{\\"si' in model.prepare(messages=messages, tools=TOOLS)[1].prompt.text


def test_a_schema_that_would_kill_or_stall_its_compiler_is_refused(models):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(4000)} | {"4000": {}}
    chain = {"name": "dig", "parameters": {"$ref": "#/$defs/0", "$defs": links}, "strict": True}
    wide = {"properties": {str(i): {} for i in range(12_000)}}
    for body in ({"tools": [{"function": chain}]}, formatted(wide)):
        with pytest.raises(ApiError, match="too complex"):
            models["qwen"].tokenizer.grammars.write(
                schema.Chat(messages=HELLO, **body).to_request().constraint
            )


class Burrow(pydantic.BaseModel):
    branches: list["Burrow"]


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_may_be_recursive(models, strict):
    function = {"name": "dig", "parameters": Burrow.model_json_schema(), "strict": strict}
    options = {"tools": [{"function": function}], "tool_choice": "required"}
    assert models["qwen"].say(DIG.replace(DUG[1], '{"branches": [{"branches": []}]}'), **options)
    assert not models["qwen"].say(DIG.replace(DUG[1], '{"branches": [1]}'), **options)


def test_white_space_cannot_go_on_for_ever(models):
    free = {"response_format": {"type": "json_object"}}
    assert models["plain"].say(json.dumps({"a": [1, {"b": 2}]}, indent=4), **free)
    assert not any(models["plain"].say(text, **free) for text in ("{\n\n}", "{  }", "{} ", "[]"))


def test_an_answer_that_its_grammar_failed_is_an_error(models):
    model = models["qwen"]
    for text, options in [('{"size"', formatted(SIZE)), (DIG[:50], {"tools": TOOLS})]:
        output = [*model.tokenizer.encode(text, False).tokens, EOS]
        with pytest.raises(ApiError, match="too complex to follow"):
            model.read(*model.prepare(**options), output)


@pytest.mark.parametrize(
    "definition",
    [
        {"const": 2**53 + 1},
        {"properties": {"a": {"enum": [1, {"b": [-(2**53) - 1]}]}}},
        {"type": "integer", "minimum": 2**53 + 1},
        {"$ref": "#/components/default", "components": {"default": {"const": 1e-30}}},
    ],
)
def test_a_strict_schema_is_refused_for_a_number_that_would_be_rounded(models, definition):
    with pytest.raises(ApiError, match="too many digits"):
        models["plain"].prepare(**formatted(definition))


@pytest.mark.parametrize(
    ("definition", "valid", "invalid"),
    [
        ({"const": 2**53}, str(2**53), str(2**53 + 1)),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-7", str(2**63)),
        ({"type": "number", "maximum": 3.4e38}, "1.5", "9" * 39),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "exclusiveMinimum": 1, "maximum": 1.5}, "1.001", "1"),
        ({"allOf": [{"type": "number", "exclusiveMinimum": 0}, {"maximum": 0.5}]}, "0.1", "0"),
        ({"type": "number", "minimum": 7, "exclusiveMinimum": True, "maximum": 7.5}, "7.2", "7"),
        ({"type": "number", "exclusiveMaximum": 0, "minimum": -0.5}, "-0.001", "-0"),
        ({"type": "string", "minLength": 2.0, "maxLength": 2**53, "pattern": None}, '"ab"', '"a"'),
    ],
)
def test_a_strict_schema_holds_at_the_edges_of_numbers(models, definition, valid, invalid):
    assert models["plain"].say(valid, **formatted(definition))
    assert not models["plain"].say(invalid, **formatted(definition))


@pytest.mark.parametrize(
    "odd",
    [
        {"pattern": r"^(?!\.)[a-z]+@[a-z]+$"},
        {"pattern": r"^(a)\1\b"},
        {"patternProperties": {"^(?!a)": {}}, "additionalProperties": False},
        {"$schema": "https://example.com/own", "$id": "a b"},
        {"multipleOf": 2**40},
        {"$ref": "#/nowhere", "minimum": "0", "maxLength": "5", "minLength": -1},
        {"$ref": "https://example.com/mail", "allOf": [{"type": "str"}]},
    ],
)
def test_a_loose_schema_loses_only_the_keyword_that_cannot_be_enforced(models, odd):
    properties = {"mail": {"type": "string"} | odd, "code": {"pattern": "^[0-9]$"}}
    definition = {"properties": properties, "required": ["mail", "code"]}
    tools = {"tools": [{"function": {"name": "dig", "parameters": definition}}]}
    for text, is_valid in [
        ('{"mail": "a@b", "code": "1"}', True),
        ('{"mail": "a@b", "code": "x"}', False),
        ('{"mail": 1, "code": "1"}', False),
    ]:
        assert bool(models["qwen"].say(text, **formatted(definition, strict=False))) == is_valid
        called = models["qwen"].say(DIG.replace(DUG[1], text), **tools, tool_choice="required")
        assert bool(called) == is_valid


def test_an_added_token_that_is_only_text_may_stand_in_a_json_string(models):
    assert models["qwen"].say('"a<think>"', **formatted({"type": "string"}))
    assert not models["hermes"].say('"a<tool_call>"', **formatted({"type": "string"}))


def test_tools_reach_the_template_as_they_were_sent(models):
    tools = [{"function": {"strict": False, "name": "dig", "returns": None}, "type": "function"}]
    theirs = transformers.AutoTokenizer.from_pretrained(models["qwen"].folder)
    expected = theirs.apply_chat_template(HELLO, tools, add_generation_prompt=True)["input_ids"]
    assert models["qwen"].prepare(tools=tools)[1].prompt.tokens == expected


def test_a_template_that_needs_a_description_gets_an_empty_one(tmp_path):
    needy = "{% for t in tools or [] %}{{ '[' + t.function.description + ']' }}{% endfor %}"
    _, prepared = Model(tmp_path, needy + HERMES_TEMPLATE).prepare(tools=TOOLS)
    assert prepared.prompt.text.startswith("[][]")


def called(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "dig", "arguments": arguments}}],
    }


def said(*parts):
    return {"role": "assistant", "content": list(parts)}


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        (called("null"), called("{}")),
        (called(None), called({})),
        (called("[1]"), called("[1]")),
        ({"role": "assistant", "function_call": {"name": "dig"}}, called("")),
        ({"role": "tool", "content": None}, {"role": "tool", "content": ""}),
        ({"role": "user", "content": None}, {"role": "user", "content": ""}),
        ({"role": "tool", "content": {"é": 1}}, {"role": "tool", "content": '{"é": 1}'}),
        (said({"type": "reasoning", "summary": []}, {"type": "text", "text": None}), said("")),
        ({"role": "function", "content": "a"}, {"role": "tool", "content": "a"}),
        (said({"type": "refusal", "refusal": "No."}, {"type": "redacted_thinking"}), said("No.")),
        (said({"type": "output_text", "text": "a"}), said({"type": "text", "text": "a"})),
        (
            said({"type": "thinking", "thinking": "Hm.", "signature": "x"}, "Yes."),
            {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."},
        ),
    ],
)
def test_a_history_as_clients_write_it_reads_as_a_clean_one(tmp_path, models, given, clean):
    thinker = Model(tmp_path, "{{ messages[1].reasoning_content }}" + HERMES_TEMPLATE)
    for model in (thinker, models["plain"]):
        texts = {model.prepare(messages=[*HELLO, m])[1].prompt.text for m in (given, clean)}
        assert len(texts) == 1


def test_text_that_may_begin_a_call_holds_its_log_probabilities_back(models):
    model, logprobs = models["plain"], Logprobs(0.0, [])
    processor = OutputProcessor(*model.prepare(tools=TOOLS, logprobs=True), model.tokenizer)
    tokens = model.tokenizer.encode("a <tob", False).tokens
    added = [processor.add(Token("r", 0, at, t, None, logprobs)) for at, t in enumerate(tokens)]
    texts = [[event.text for event in events if isinstance(event, Text)] for events in added]
    assert texts == [["a"], [], [], [], [], [" <tob"]] and len(added[-1]) == 6


@given(st.lists(st.integers(0, WIDTH - 1), min_size=1, max_size=30))
def test_a_stop_string_that_never_comes_changes_no_event(models, output):
    def events(**body):
        processor = OutputProcessor(*model.prepare(**body), model.tokenizer)
        ends = [None] * (len(output) - 1) + [Finish.LENGTH]
        return [processor.add(Token("r", 0, at, output[at], end)) for at, end in enumerate(ends)]

    model = models["plain"]
    assert events() == events(stop="\U0010fffd")


def test_held_white_space_is_not_read_again_with_each_token(monkeypatch):
    lengths, read = [], Parser._in_text
    monkeypatch.setattr(Parser, "_in_text", lambda p, t: lengths.append(len(t)) or read(p, t))
    assert parsed(HERMES, [" \n"] * 500 + ["a"]) == (" \n" * 500 + "a", [])
    assert max(lengths) == 2


def test_a_run_of_results_becomes_one_turn(models):
    results = [{"role": "tool", "content": str(number)} for number in range(12_000)]
    (conversation,) = schema.Chat(messages=[*HELLO, *results]).to_request().prompts
    text = models["plain"].tokenizer.template.render(conversation)
    assert (text.count("<s>user"), text.count("<tool_response>")) == (2, 12_000)
