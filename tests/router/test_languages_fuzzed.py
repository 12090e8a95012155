"""Random patterns, grammars and schemas, against the libraries that define what they mean.

Each check takes a seed. To search further, call it with more seeds than its test does.
"""

import itertools
import json
import random
import re
from decimal import Decimal

import jsonschema
import lark
import pytest

from router.text import json_schema
from router.text.grammar_trial import Translation
from router.text.languages import translate
from router.text.languages.expressions import BadGrammar
from router.text.languages.gbnf import TokenNames
from router.text.lark import json_rule
from tests.router.texts import accepts, all_texts, drawn, matcher_of

pytestmark = pytest.mark.slow

NO_TOKENS = TokenNames({}, [])


def every_text(alphabet, longest):
    lengths = range(longest + 1)
    return ["".join(each) for n in lengths for each in itertools.product(alphabet, repeat=n)]


def allowed_by(translation, text, alphabet, longest):
    try:
        grammar = translation(text)
    except BadGrammar as error:
        assert "no text matches it" in str(error), text
        return set()
    return all_texts(matcher_of(f"start: %lark {{\n{grammar}\n}}"), alphabet, longest)


def as_grammar(text):
    return translate.grammar(text, NO_TOKENS)


PATTERN_ALPHABET = "aB1 \n-٣"
ATOMS = r"a b B 1 - \- . \d \D \w \W \s \S \n \x61 \u0663 \141 ٣ { ] [ab] [^a] [\d-] [^\W\d] []a]"
ATOMS += r" [\s\S] [A-Z] [^\D1] [a\b] [--1] [^\n-a] [a&&1] (?#x)a"
ANCHORS = r"^ $ \b \B \A \Z".split()
QUANTIFIERS = "* + ? *? +? ?? {2} {,2} {1,} {1,2} {0,3}? {0}".split()
GROUPS = "( ( (?: (?i: (?s: (?m: (?-i:".split()


def random_pattern(rng, depth=2):
    def item():
        if rng.random() < 0.2:
            return rng.choice(ANCHORS)
        is_group = depth and rng.random() < 0.3
        if is_group:
            atom = f"{rng.choice(GROUPS)}{random_pattern(rng, depth - 1)})"
        else:
            atom = rng.choice(ATOMS.split())
        return atom + rng.choice(QUANTIFIERS) * (rng.random() < 0.45)

    options = rng.choice([1, 1, 2, 3])
    return "|".join("".join(item() for _ in range(rng.randint(0, 3))) for _ in range(options))


def check_pattern(seed):
    rng = random.Random(seed)
    pattern = rng.choice(["", "", "(?i)", "(?s)", "(?m)", "(?x)"]) + random_pattern(rng)
    theirs = re.compile(pattern, re.ASCII)
    # Python differs from JSON Schema: `$` holds before a last newline, and `\B` not in "".
    texts = {
        text
        for text in every_text(PATTERN_ALPHABET, 3)
        if not ("$" in pattern and text.endswith("\n")) and not (r"\B" in pattern and not text)
    }
    ours = allowed_by(translate.regex, pattern, PATTERN_ALPHABET, 3)
    assert ours & texts == set(filter(theirs.fullmatch, texts)), pattern

    string = {"type": "string", "pattern": translate.schema_pattern(pattern)}
    matcher = matcher_of(f"start: {json_rule({'anyOf': [string, {'type': 'null'}]}, True)}")
    for text in rng.sample(sorted(texts), 60):
        is_allowed = accepts(matcher, json.dumps(text, ensure_ascii=False))
        assert is_allowed == bool(theirs.search(text)), (pattern, text)


@pytest.mark.filterwarnings("ignore:Possible set:FutureWarning")
def test_a_pattern_matches_what_it_does_in_python():
    for seed in range(60):
        check_pattern(seed)


GBNF_ALPHABET = "abé"
GBNF_LONGEST = 5
GBNF_NAMES = ["root", "start", "Item", "item", "an-item"]
GBNF_ATOMS = {
    '"a"': ["a"],
    '"b"': ["b"],
    '"ab"': ["ab"],
    r'"\x61\u00e9"': ["aé"],
    '"bab"': ["bab"],
    '""': [""],
    "[ab]": ["a", "b"],
    "[^a]": ["b", "é"],
    r"[b-\xe9]": ["b", "é"],
    ".": ["a", "b", "é"],
    "([ab]+)": every_text("ab", GBNF_LONGEST)[1:],
    '("a"+)': every_text("a", GBNF_LONGEST)[1:],
}
GBNF_COUNTS = {
    "*": (0, 9),
    "+": (1, 9),
    "?": (0, 1),
    "{2}": (2, 2),
    "{1,2}": (1, 2),
    "{2,}": (2, 9),
}


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a) + len(b) <= GBNF_LONGEST}


def random_gbnf(rng, names, depth=1):
    """A rule's body, and a function from each rule's short texts to the body's."""

    def item():
        kind = rng.random()
        if kind < 0.3:
            name = rng.choice(names)
            text, texts_of = name, lambda known: known[name]
        elif depth and kind < 0.45:
            inner, texts_of = random_gbnf(rng, names, depth - 1)
            text = f"( # a comment\r\n{inner})"
        else:
            atom = rng.choice(list(GBNF_ATOMS))
            text, texts_of = atom, lambda _: GBNF_ATOMS[atom]
        if rng.random() < 0.65:
            return text, texts_of
        sign = rng.choice(list(GBNF_COUNTS))
        least, most = GBNF_COUNTS[sign]

        def repeated(known):
            rounds = itertools.accumulate([texts_of(known)] * most, joined, initial={""})
            return set().union(*list(rounds)[least:])

        return text + sign, repeated

    options = [[item() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))]

    def texts_of(known):
        texts = set()
        for option in options:
            *_, whole = itertools.accumulate((of(known) for _, of in option), joined, initial={""})
            texts |= whole
        return texts

    return " |\n  ".join(" ".join(text for text, _ in option) for option in options), texts_of


def check_gbnf(seed):
    """A grammar's texts are the least sets that satisfy its rules, read as equations."""
    rng = random.Random(seed)
    names = GBNF_NAMES[: rng.randint(1, len(GBNF_NAMES))]
    rules = {name: random_gbnf(rng, names) for name in names}
    known = {name: set() for name in names}
    while (more := {name: of(known) for name, (_, of) in rules.items()}) != known:
        known = more
    text = "".join(f"{name} ::= {body}\n" for name, (body, _) in rules.items())
    assert allowed_by(as_grammar, text, GBNF_ALPHABET, GBNF_LONGEST) == known["root"], text


def test_a_gbnf_grammar_allows_exactly_the_texts_that_its_rules_derive():
    for seed in range(40):
        check_gbnf(seed)


LARK_ALPHABET = "aB "
LARK_LONGEST = 4
LARK_FIXED = ['"a"', '"B"', '"aB"', '"b"i', '"Ba "', '" a"', '"A".."Z"', "/[aB]/", r"/\w\S/"]
LARK_ANCHORED = [r"/a\b/", r"/\b\w/", r"/\BB/", "/^a/", "/B$/"]
LARK_OPEN = ["/a+/", r"/\w+/", "/a|aB/", "/B.*?B/", "/aB?/", "/a(Ba)*/", "WORD", "PAIR"]
LARK_TERMINALS = '%import common.WORD\nPAIR.2: "a" | "a" "B"~1..2\n'


def random_lark(rng, atoms, ignored, most_rules):
    names = ["top", "one", "_two"][: rng.randint(1, most_rules)]

    def body(depth):
        def item():
            kind = rng.random()
            if depth and kind < 0.1:
                return f"[{body(depth - 1)}]"
            text = rng.choice(names if kind < 0.35 else atoms)
            return text + rng.choice(["*", "+", "?", "~2"]) * (rng.random() < 0.25)

        options = range(rng.randint(1, 3))
        return "\n  | ".join(" ".join(item() for _ in range(rng.randint(1, 3))) for _ in options)

    rules = [
        f"{rng.choice(['', '!', '?' * (name[0] != '_')])}{name}: {body(1)}\n" for name in names
    ]
    return "start: top\n" + "".join(rules) + LARK_TERMINALS + rng.choice(["", ignored])


def parsed_by_lark(text):
    """None if Lark refuses the grammar, as it does where two optional parts give one rule."""
    try:
        parser = lark.Lark(text, ambiguity="forest")
    except lark.GrammarError:
        return None

    def parses(sample):
        try:
            parser.parse(sample)
        except lark.UnexpectedInput:
            return False
        return True

    return set(filter(parses, every_text(LARK_ALPHABET, LARK_LONGEST)))


def check_lark(seed, atoms=LARK_FIXED, most_rules=3):
    text = random_lark(random.Random(seed), atoms, '%ignore " "', most_rules)
    theirs = parsed_by_lark(text)
    assert theirs in (None, allowed_by(as_grammar, text, LARK_ALPHABET, LARK_LONGEST)), text


def check_anchored_lark(seed):
    check_lark(seed, LARK_FIXED + LARK_ANCHORED, most_rules=1)


def check_greedy_lark(seed):
    """Here the longest of two rival terminals may win, as with Lark's LALR parser."""
    text = random_lark(random.Random(seed), LARK_FIXED + LARK_OPEN, "%ignore / +/", 3)
    if theirs := parsed_by_lark(text):
        assert allowed_by(as_grammar, text, LARK_ALPHABET, LARK_LONGEST) <= theirs, text


@pytest.mark.parametrize("check", [check_lark, check_anchored_lark, check_greedy_lark])
def test_a_lark_grammar_allows_what_lark_parses(check):
    for seed in range(8):
        check(seed)


def check_terminal(seed):
    """Lark takes the first match that `re` finds, which need not be the longest."""
    rng = random.Random(seed)

    def options(depth):
        def item():
            is_group = depth and rng.random() < 0.4
            atom = f"({options(depth - 1)})" if is_group else rng.choice(["a", "B", "[aB]", "."])
            return atom + rng.choice(["", "", *QUANTIFIERS[:-1]])

        # Each option has some text, since engines differ on a loop's empty rounds.
        return "|".join(rng.choice("aB") + item() + item() for _ in range(rng.randint(1, 2)))

    pattern = options(1)
    texts = every_text("aB", 6)
    theirs = {text for text in texts if (found := re.match(pattern, text)) and found[0] == text}
    assert allowed_by(as_grammar, f"start: /{pattern}/", "aB", 6) == theirs, pattern


def test_a_lark_terminal_takes_the_match_that_python_prefers():
    for seed in range(20):
        check_terminal(seed)


NUMBERS = [-2, -1.5, -0.5, 0, 0.25, 0.5, 1, 1.0, 2, 7, 10, 12.5]
STRINGS = ["", "a", "ab", "a1", "12", "B-", "a b", "a\\", 'a"', "é", "abab"]
SCHEMA_PATTERNS = [r"^\d+$", "a", "^a|b$", r"\bb", r"^[\w-]{2}$", r"^[^\s]*?$", "(?i)^b", r"[\\\"]"]
KEYS = ["a", "b1", "pattern"]


def random_schema(rng, depth=2):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.4}

    def inner():
        return random_schema(rng, depth - 1)

    kinds = ["number", "integer", "string", "enum"] + ["array", "object", "anyOf", "allOf"] * depth
    match kind := rng.choice(kinds):
        case "number" | "integer":
            bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            return {"type": kind} | some(**{key: rng.choice(NUMBERS) for key in bounds})
        case "string":
            lengths = some(minLength=rng.choice([1, 2.0]), maxLength=rng.choice([2, 3, 2**40]))
            return {"type": kind, "pattern": rng.choice(SCHEMA_PATTERNS)} | lengths
        case "enum":
            return {"enum": rng.sample([*STRINGS, 0.5, 7, None, True], 3)}
        case "array":
            return {"type": kind, "items": inner()} | some(minItems=1, maxItems=2)
        case "object":
            properties = {key: inner() for key in KEYS[: rng.randint(0, 3)]}
            more = some(required=list(properties)[:1], patternProperties={r"\d$": inner()})
            return {"type": kind, "properties": properties, "additionalProperties": False} | more
    return {kind: [inner(), inner()]}


def random_value(rng, schema):
    """One that may well satisfy it, with its keys in the order in which a model must write them."""
    if options := schema.get("anyOf") or schema.get("allOf"):
        return random_value(rng, rng.choice(options))
    match schema.get("type"):
        case "array":
            return [random_value(rng, schema["items"]) for _ in range(rng.randint(0, 3))]
        case "object":
            members = schema["properties"].items()
            return {key: random_value(rng, each) for key, each in members if rng.random() < 0.7}
        case "number" | "integer":
            return rng.choice([number for number in NUMBERS if repr(number) != "1.0"])
    return rng.choice(schema.get("enum", []) + STRINGS)


def check_schema(seed):
    def translated(patterns):
        return [Translation(translate.schema_pattern(each), None) for each in patterns]

    rng = random.Random(seed)
    schema = {"anyOf": [random_schema(rng), {"type": "null"}]}
    (prepared,) = json_schema.prepare([schema], True, None, translated)
    matcher = matcher_of(f"start: {json_rule(prepared, True)}")
    validator = jsonschema.Draft202012Validator(schema)
    for _ in range(20):
        value = random_value(rng, schema["anyOf"][0])
        text = json.dumps(value, ensure_ascii=False)
        # jsonschema's `\w` and `\b` are Python's, which take in more than the standard's.
        if text.isascii():
            assert accepts(matcher, text) == validator.is_valid(value), (schema, text)
    for _ in range(10):
        if text := drawn(matcher, rng, 40, b'{}[]",:-.0129abBtrue'):
            assert validator.is_valid(json.loads(text, parse_float=Decimal)), (schema, text)


def test_a_strict_schema_allows_what_jsonschema_does():
    for seed in range(60):
        check_schema(seed)
