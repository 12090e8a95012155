import pytest

from router.text.answer_check import violation

SLOPPY = {"type": "list", "required": "a", "$ref": "#/nowhere", "items": {"multipleOf": 0.1}}


@pytest.mark.parametrize(
    ("schema", "answer", "reason"),
    [
        ({"items": {"uniqueItems": True}}, "[[1, 1]]", "it breaks items/uniqueItems"),
        (SLOPPY, "[0.3]", None),
        ({"pattern": r"^(?!\s)\p{Nd}+$"}, '"Hello"', "it breaks pattern"),
        ({"pattern": r"^\W$"}, '"é"', None),
        ({"dependencies": {"a": ["b"]}}, '{"a": 1}', "it breaks dependencies"),
        ({"pattern": "(?<"}, '"a"', "it could not be checked"),
        ({"pattern": "^(?=(a|aa)+$)"}, f'"{"a" * 90}b"', "it could not be checked"),
    ],
)
def test_an_answer_is_checked_against_what_a_schema_means(schema, answer, reason):
    assert violation(schema, answer) == reason
