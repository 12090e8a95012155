"""Patterns, choices and grammars as people write them."""

import json
import re

import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from router.errors import ApiError
from router.text import json_schema
from router.text.argument_rules import arguments_rule
from router.text.formats import GEMMA_QUOTE, Syntax
from router.text.grammar_trial import Translation
from router.text.languages import translate
from router.text.languages.expressions import BadGrammar
from router.text.languages.gbnf import TokenNames
from router.text.lark import LarkRules, choice_rule
from tests.checkpoints import EOS
from tests.router.test_formats import THINKER
from tests.router.test_tools import MODELS, Model, formatted
from tests.router.texts import accepts, matcher_of

SKY = 'root ::= "The sky is " words "."\nwords ::= [a-zA-Z .,]+'
GBNF_JSON = r"""
root   ::= space value space
value  ::= object | list | text | "-"? [0-9]+ | "null"
object ::= "{" space (member ("," member)*)? "}"
member ::= space text space ":" root
list   ::= "[" space (root ("," root)*)? "]"
text   ::= "\"" letters "\""
letters ::= ([^"\\] | "\\" ["\\n]) letters |
           ""
space  ::= ([ \n] space)?
"""
GBNF_SQL = """
    root ::= select_statement

    select_statement ::= "SELECT " column " from " table " where " condition

    column ::= "col_1 " | "col_2 "
    table ::= "table_1 "
        | "table_2 "
    condition ::= column "= " number
    number ::= "1 " | "2 "
"""
GBNF_PROGRAM = r"""
root  ::= line+
line  ::= ("in" | "int" | "print") space value space | name space "=" space value space
value ::= name | [0-9]+ | "(" value ")"
name  ::= [a-z] [a-z0-9]*
space ::= [ \n]*
"""
LARK_SQL = """
    ?start: select_statement
    ?select_statement: "SELECT " column_list " FROM " table_name
    ?column_list: column_name ("," column_name)*
    ?table_name: identifier
    ?column_name: identifier
    ?identifier: /[a-zA-Z_][a-zA-Z0-9_]*/
"""
LARK_QUERY = """
// A comment may say ::= too.
start: "select"i list{NAME} "from"i NAME ["where"i test]
list{item}: item ("," item)*
?test.2: value ("<" | "<=" | "=") value -> comparison
       | "not"i test | "(" test ")"
!value: NAME | SIGNED_NUMBER | ESCAPED_STRING
%import common.CNAME -> NAME
%import common (SIGNED_NUMBER, ESCAPED_STRING, WS, C_COMMENT, SQL_COMMENT)
%ignore WS
%ignore C_COMMENT
%ignore SQL_COMMENT
"""


def translated(text):
    return translate.grammar(text, TokenNames({}, []))


def assert_allows(grammar, valid, invalid):
    matcher = matcher_of(grammar)
    assert [text for text in valid + invalid if accepts(matcher, text)] == valid


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        (SKY, ["The sky is blue.", "The sky is a. b.."], ["The sky is blue", "The sky is ."]),
        ('root ::= "(" root ")" | words "."\nwords ::= [a-z.]+', ["((a.b.))"], ["(a)", "(a."]),
        ('root ::= "a" root "b" | "ab" root "c" | "b"', ["abb", "abbc", "aabbcb"], ["abc"]),
        (r'root ::= "caf\u00e9\x21\U0001F600\ud83d\ude00"', ["café!😀😀"], ["cafe!😀😀"]),
        (r'root ::= [\[\]\-^/&~] "\"\\#/" [+-]', ['["\\#/-', '^"\\#/+'], ['a"\\#/+', '["\\#/,']),
        ('root ::= start Item item\nstart ::= "s"\nItem ::= "I"\nitem ::= "i"', ["sIi"], ["sii"]),
        ('root ::= a-b a_b\na-b ::= "1"\na_b ::= "2"', ["12"], ["11", "22"]),
        ('\ufeff# note\r\nroot ::= ( "a" # one\r\n "b" ) |\r\n "c"\r\n', ["ab", "c"], ["a"]),
        ('root ::= .{2} "a"{ 1, 2 } "bc"{2,}', ["\né" + "abcbc"], ["xxaaabcbc", "xxabcc"]),
        ('root ::= | "a" | ("b" | )  "c"', ["", "a", "c", "bc"], ["b"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ('root ::= "a" | endless\nendless ::= "b" endless', ["a"], ["b"]),
        (GBNF_JSON, [' {"a" : [ 1 , "b\\"" ],\n"c":{ }} '], ['{"a":1,}', "[1 2]"]),
        (GBNF_PROGRAM, ["print(a)b=1 int c\nprinter = in in d"], ["a=", "a b"]),
        ('root ::= "(" root ")" | [a-z]+ "ing" root?', ["(singing)", "aingbing"], ["ing"]),
        (GBNF_SQL, ["SELECT col_1  from table_2  where col_2 = 1 "], ["SELECT col_1 "]),
        ('?start: "yes" | "no"', ["yes", "no"], ["", "yesno"]),
        ('!start: "a::=b"\r\n', ["a::=b"], ["a"]),
        (LARK_SQL, ["SELECT a,FROM FROM b_1"], ["SELECT a, b FROM c", "SELECT a FROM "]),
        (LARK_SQL + '%ignore " "', [" SELECT a , Fb  FROM c "], ["SELECT a b FROM c"]),
        (
            LARK_QUERY,
            [
                " SELECT a, b /* c */ From t where NOT (a<=-1.5) -- d",
                'select a from t where a="\\""',
            ],
            ["select afrom t", "select a /* */ */ from t", 'select a from t where a="" "'],
        ),
        (LARK_QUERY, ["select a -- b\nfrom t"], ["select a -- from t"]),
        ('start: "a" "bc" | "ab" "d"', ["abc", "abd"], ["ab"]),
        ('start: NUMBER "em"\n%import common.NUMBER', ["12em", "1e2em"], ["12e"]),
        ('start: "Sky " WORDS "."\nWORDS: /[a-z .]+/', ["Sky a. b."], ["Sky a"]),
        (r"start: /\bif\b/ /\w+/" + '\n%ignore " "', ["if a"], ["ifa"]),
        (r'start: /^\d\w$/ | "é"i "a".."c"~2 ""', ["1_", "Éab"], ["٣a", "1é", "éa"]),
        ("start: UNESCAPED_STRING\n%import common.UNESCAPED_STRING", ['"a\\"'], ['"a"b"']),
        ("start: " + " ".join(f'"{n},"?' for n in range(40)), ["3,39,"], ["39,3,"]),
        (r'start: /\d/{2} %json {"enum": ["/a/"]}', ['12"/a/"'], ['٣٣"/a/"']),
    ],
)
def test_a_grammar_means_what_it_does_to_llama_cpp_or_to_lark(grammar, valid, invalid):
    assert_allows(translated(grammar), valid, invalid)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "Lark: it has no rule named start"),
        ("not a grammar", "Lark: Expecting rule or terminal definition"),
        ('start ::= "a"', "GBNF: it has no rule named root"),
        ("root ::= Item\nitem ::= .", "the rule Item is used but not defined"),
        ('root ::= "a"\n\n  | ("b"', "a group is not closed, at line 3"),
        ('root ::= "a', "a string is not closed"),
        (r"root ::= [\d]", r"\d is an unknown or incomplete escape"),
        ('root ::= "a"{3,2}', "at least 3 times, but at most 2"),
        ('root ::= "a" root', "no text matches it"),
        ("root ::= <none>", "<none> is not one of this model's tokens"),
        ('root ::= a\na: "b"', "cannot be mixed"),
        ('start: a\na ::= "b"', "cannot be mixed"),
        ("start: item", "'item' used but not defined"),
        ("start: /a(?=b)/", "in the terminal /a(?=b)/: look-around cannot be enforced"),
        ('start: "ab".."c"', "must be single characters"),
        ("start: _INDENT\n%declare _INDENT", "_INDENT is declared, but no text is defined"),
        ("start: X\n%import .own.X", "only common and unicode can be imported"),
        ("start[temperature=0.1]: /a/", "a rule's temperature cannot be enforced"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(BadGrammar, match=re.escape(cause)):
        translated(grammar)


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (SKY, "The sky is "),
        (GBNF_JSON, '{"a": ["'),
        (LARK_QUERY, 'select a from b where c = "'),
        (GBNF_PROGRAM, "a = "),
        ('root ::= "<" [a-z]+ ">" (text | root)* "</>"\ntext ::= [^<]+', "<a>"),
        ('root ::= "<" [a-z]+ ">" ([^<] | root)* "</>"', "<a>"),
        ('root ::= [a-z] [a-z0-9]* | [0-9]+ | "(" (root " "*)* ")"', "("),
        ('root ::= "(" root ")" | [a-z)]+', "("),
    ],
)
def test_free_text_in_a_usual_grammar_is_left_to_the_lexer(grammar, text):
    """The parser cannot weigh each character of a large vocabulary, but the lexer can."""
    words = [a + b + c for a in "abcdefghij" for b in "abcdefghij" for c in "abcdefghij"]
    spelled = [*map(chr, range(0x21, 0x7F)), "Ġ", *words]
    tokenizer = {
        "model": {
            "type": "BPE",
            "vocab": {word: n for n, word in enumerate(spelled)},
            "merges": [],
        },
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
    }
    ends = LLTokenizer(json.dumps(tokenizer), eos_token=0)
    matcher = LLMatcher(ends, translated(grammar), limits=LLParserLimits(step_max_items=500))
    assert matcher.consume_tokens([spelled.index(each) for each in text.replace(" ", "Ġ") + "a"])
    assert matcher.compute_logit_bias()[spelled.index("abc")], matcher.get_error()


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"\d[\d][^\D]\w[\w]", ["123a_"], ["٣23a_", "1٣3a_", "12٣a_", "123é_", "123aé"]),
        (r"\D\W\s\S", ["٣é a", "a-\u00a0a"], ["1é a", "a- \u00a0"]),
        (r"(?u)\d\w\b", ["٣é"], ["a1"]),
        (r"^(yes|no)$|^\d{2}\Z", ["yes", "12"], ["yes\n"]),
        (r"(\b\w+(,|$))+", ["a,b", "a,"], ["a,,"]),
        (r"<.+?>", ["<a>", "<a>b>"], ["<>"]),
        (r"(?i)é[a-z]", ["Ék", "éK"], ["é\u212a"]),
        (r"(?P<a>a)(?<b>b)/\/[\w-.][^]", ["ab//-\n"], ["ab//,a"]),
        (r"\p{Han}\P{L}[[:alpha:]]\u{1F600}\N{DIGIT ONE}\cJ", ["漢1a😀1\n"], ["a1a😀1\n"]),
        (r"{a}{,2}\<", ["{a<", "{a}}<"], ["{a}}}<"]),
        ("(?x) a b  # c \n [ ] c", ["ab c"], ["abc"]),
        ("", [""], ["a"]),
    ],
)
def test_a_pattern_is_read_as_people_write_it(pattern, valid, invalid):
    assert_allows(translate.regex(pattern), valid, invalid)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a*+a", "a possessive quantifier"),
        (r"(a)\1", "a backreference"),
        ("(?<!a)b", "look-around"),
        ("[a-z&&[^b]]", "an operation on classes"),
        ("[z-a]", "runs backwards"),
        ("a**", "nothing to repeat, at line 1, column 3"),
        ("a\\", "an escape is not closed"),
        (r"\p{Nope}", "no property Nope"),
        (r"a\bb", "no text matches it"),
        ("a{9999999999}", "repeated more than"),
    ],
)
def test_a_pattern_that_cannot_be_enforced_is_refused_with_its_cause(pattern, cause):
    with pytest.raises(BadGrammar, match=cause):
        translate.regex(pattern)


def test_a_choice_may_be_any_string():
    odd = ["", "a", "ab", "a b ", '"', "\\n", "\n", "\0\x7f", "é😀", "/a*/", "}", "# a"]
    many = [str(number) for number in range(3000)]
    assert_allows(f"start: {choice_rule(odd + many)}", [*odd, "2999"], ["b", "a b", "3000"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("languages"), *MODELS["hermes"])


@pytest.mark.parametrize(
    ("body", "valid", "invalid"),
    [
        ({"guided_grammar": SKY}, "The sky is blue.", "The sky is blue"),
        ({"guided_grammar": '?start: "yes" | "no"'}, "yes", "y"),
        ({"guided_grammar": 'root ::= start "\\u00e9"\nstart ::= "caf"'}, "café", "cafe"),
        ({"guided_regex": r"\d"}, "3", "٣"),
        (formatted({"pattern": r"^a|\bb[\d]$"}), '"c b3"', '"cb3"'),
    ],
)
def test_a_request_is_held_to_its_translated_constraint(model, body, valid, invalid):
    assert model.say(valid, **body) == (valid, [], "stop")
    assert model.say(invalid, **body) is None


def test_an_answer_keeps_its_own_white_space_after_the_thinking(tmp_path):
    thinker = Model(tmp_path, THINKER, ["<think>", "</think>"], [])
    body = {"guided_choice": [" a", "\nb", "\n\nc"]}
    for written, answer in [(" a", " a"), ("\n\n a", " a"), ("\nb", "\nb"), ("\n\n\n\nc", "\n\nc")]:
        assert thinker.say(f"<think>x</think>{written}", **body) == (answer, [], "stop")
    assert thinker.say("<think>x</think>\n\nc", **body) is None


def test_a_pattern_means_the_same_in_a_call_that_is_not_json():
    def translated_patterns(patterns):
        return [Translation(translate.schema_pattern(each), None) for each in patterns]

    given = {"properties": {"a": {"type": "string", "pattern": r"^\d|b$"}}, "required": ["a"]}
    (schema,) = json_schema.prepare([given | {"type": "object"}], True, None, translated_patterns)
    rules = LarkRules({})
    matcher = matcher_of(rules.grammar(arguments_rule(rules, Syntax.GEMMA, schema, True, tail="")))
    values = ["1x", "xb", "x1", "٣"]
    allowed = [v for v in values if accepts(matcher, f"{{a:{GEMMA_QUOTE}{v}{GEMMA_QUOTE}}}")]
    assert allowed == ["1x", "xb"]


def test_gbnf_may_name_tokens_but_no_other_token_ends_the_answer(model):
    grammar = "root ::= <tool_call> !</tool_call>* </tool_call>"
    _, prepared = model.prepare(guided_grammar=grammar)
    tokens = model.tokenizer.encode("<tool_call>a</tool_call>", False).tokens
    assert model.allowed(prepared, []) == tokens[:1]
    assert set(tokens[1:]) <= set(model.allowed(prepared, tokens[:2]))
    assert EOS not in model.allowed(prepared, tokens[:2])
    assert model.allowed(prepared, tokens) == [EOS]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"guided_regex": "a" * (129 << 10)}, "the regex cannot be used: it is over 128 KiB"),
        ({"guided_choice": ["a" * 1024] * 129}, "the choice cannot be used: it is over 128 KiB"),
        ({"guided_grammar": "#" * (129 << 10)}, "the grammar cannot be used: it is over 128 KiB"),
        ({"guided_regex": "(" * 50_000}, "too complex"),
        ({"guided_grammar": 'start: t{"a"}\nt{x}: x | t{t{x}}'}, "too complex"),
    ],
)
def test_a_constraint_beyond_the_limits_is_refused(model, body, cause):
    with pytest.raises(ApiError, match=cause):
        model.prepare(**body)
