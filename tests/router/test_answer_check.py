import pytest

from router.text.answer_check import violation

SLOPPY = {"type": "list", "required": "a", "$ref": "#/nowhere", "items": {"multipleOf": 0.1}}


@pytest.mark.parametrize(
    ("schema", "answer", "reason"),
    [
        ({"items": {"uniqueItems": True}}, "[[1, 1]]", "it breaks items/uniqueItems"),
        (SLOPPY, "[0.3]", None),
        ({"pattern": "^(?=(a+)+$)"}, f'"{"a" * 60}b"', "it could not be checked"),
    ],
)
def test_an_answer_is_checked_against_what_a_schema_means(schema, answer, reason):
    assert violation(schema, answer) == reason
