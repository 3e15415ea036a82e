"""Text that people and apps supply, made fit to store and to show on one line."""

import unicodedata

from authsrv.core.errors import RequestError

_MAX_NAME = 60
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of Persian and of emoji
_BLANKS = "\u115f\u1160\u2800\u3164\uffa0"  # letters and symbols to Unicode, but drawn as a gap


def one_line(text: str) -> str:
    """Collapse white space and drop control characters, which can reorder or hide other text."""
    spaced = (" " if c.isspace() or c in _BLANKS else c for c in text)
    shown = "".join(
        c for c in spaced if unicodedata.category(c) not in ("Cc", "Cf", "Cs") or c in _JOINERS
    )
    return " ".join(unicodedata.normalize("NFC", shown).split()).strip(" " + _JOINERS)


def compact(text: str) -> str:
    """Return pasted text without white space, invisible marks or full-width forms."""
    plain = unicodedata.normalize("NFKC", text)
    return "".join(c for c in plain if not c.isspace() and unicodedata.category(c) != "Cf")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def parse_name(text: str, what: str) -> str:
    name = one_line(text)
    if not name:
        raise RequestError(f"Enter {what}.")
    if len(name) > _MAX_NAME:
        raise RequestError(f"Use at most {_MAX_NAME} characters for {what}.")
    return name


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
