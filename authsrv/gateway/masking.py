"""Keeps secrets out of what apps, pages and logs get, even if the upstream echoes them."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from string import ascii_lowercase
from typing import Any
from urllib.parse import quote

from authsrv.guard.protocol import exact_json

HIDDEN = "[hidden]"

_SHORTEST = 12  # a shorter value may be a word or a price, and masking those would change results
# These end the name of a secret. A bare `token` is usually a coin, and `apiKeyIndex` is no key.
_ENDINGS = (
    rb"(private|priv|secret|api|access|signing|signer|wallet)keys?(hex)?|secrets?|password|passwd"
    rb"|(pass|seed|recovery|secret)phrase|mnemonic(phrase)?"
    rb"|(access|api|auth|bearer|refresh|session)token"
)
_SECRET_NAME = re.compile(rb"(%s|^authorization)$" % _ENDINGS)
_PART_OF_ONE = re.compile(rb"%s|authorization" % _ENDINGS)
_NOT_LETTERS = bytes(set(range(256)) - set(ascii_lowercase.encode()))


def is_named_as_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(_letters(name[-100:])))


def is_secret_setting(name: str) -> bool:
    """Judge a header or a variable. Unlike in an argument, a key or a token there is no coin."""
    return is_named_as_secret(name) or name.lower().endswith(("key", "token"))


def secrets_among(names: Collection[str]) -> set[str]:
    """A message may have thousands of names, so they are first searched all at once."""
    suspect = _PART_OF_ONE.search(_letters("".join([name[-100:] for name in names])))
    return set(filter(is_named_as_secret, names)) if suspect else set()


def _letters(text: str) -> bytes:
    return text.lower().encode("ascii", "ignore").translate(None, _NOT_LETTERS)


class Mask:
    def __init__(self, secrets: Iterable[str]) -> None:
        self.secrets = list(secrets)
        spellings = {spelling for secret in self.secrets for spelling in _spellings(secret)}
        self._spellings = sorted(spellings, key=len, reverse=True)
        # JSON writers escape different characters, but none escapes a letter or a digit.
        runs = (re.split(r"[^A-Za-z0-9]", spelling) for spelling in spellings)
        self._clues = {max(run, key=len).encode() for run in runs}

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, HIDDEN)
        return text

    def parse(self, data: bytes) -> Any:
        """Read a server's JSON, and mask the secrets in its strings."""
        value = exact_json.parse(data)
        if not (self._clues and any(clue in data for clue in self._clues)):
            return value
        return exact_json.mapped(value, lambda one: self.text(one) if isinstance(one, str) else one)


def _spellings(secret: str) -> Iterator[str]:
    """Yield the forms in which a server may repeat a secret, or the key in `Bearer <key>`."""
    for part in {secret, *secret.split(), secret.removeprefix("0x")}:
        if len(part) >= _SHORTEST:
            escaped = json.dumps(part)[1:-1]  # a result's text is often JSON itself
            yield from (part, part.lower(), part.upper(), quote(part, safe=""))
            yield from (escaped, escaped.replace("/", "\\/"))
