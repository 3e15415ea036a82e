import pytest

from authsrv.core.errors import RequestError
from authsrv.core.text import compact, one_line, parse_name


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("  My\r\n\tagent\u2028", "My agent"),
        ("My \u200b agent", "My agent"),
        ("\u202etnega\0\ud800", "tnega"),
        ("Cafe\u200b\u0301", "Caf\u00e9"),
        ("\U0001f469\u200d\U0001f680", "\U0001f469\u200d\U0001f680"),
    ],
)
def test_one_line_keeps_what_shows_and_is_stable(typed, shown):
    assert one_line(typed) == one_line(shown) == shown


def test_compact_undoes_what_pasting_adds():
    assert compact("\ufeff0ｘAB cd\u00a0\n") == "0xABcd"


@pytest.mark.parametrize("typed", ["", " \n", "\u200d\u200b", "\u3164\u2800"])
def test_a_name_must_show(typed):
    with pytest.raises(RequestError, match="Enter a name"):
        parse_name(typed, "a name")


def test_a_long_name_is_refused_and_not_cut():
    assert parse_name(f" {'a' * 60} ", "a name") == "a" * 60
    with pytest.raises(RequestError, match="at most 60"):
        parse_name("a" * 61, "a name")
