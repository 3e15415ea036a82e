"""Reading AUTHSRV_* variables from the environment and from `.env`.

A line that was skipped or a name that was ignored would leave a default in force, such as open
sign-up, so both are refused.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from itertools import product
from pathlib import Path

from dotenv.parser import Binding

from authsrv.guard.protocol.pinned import dotenv_lines

_PREFIX = "authsrv_"
# These are the guard's settings. They are ignored, as an MCP server may share our environment.
_GUARD_NAMES = ("resource", "client_id", "client_secret", "internal_url")
# Kubernetes sets these for each service whose name is, or starts with, "authsrv".
_KUBERNETES = re.compile(
    r"(\w+_)?(service_host=|service_port(_\w+)?=|port=(tcp|udp|sctp)://|port_\d+_(tcp|udp|sctp))"
)
# Libraries read these from the environment alone, so those in `.env` are put there.
_FOR_LIBRARIES = re.compile(
    r"SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|PG[A-Z]+|(?i:(https?|all|no)_proxy)"
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SETTING = re.compile(r"AUTHSRV_\w+\s*=")
_VARIABLE = re.compile(r"\$\{[^{}]+\}|\$\([^()]+\)")
_SECRET = re.compile(r"secret|token|^(database|smtp)_url")


class SettingsError(Exception):
    """A configuration mistake. Its message is one line that names the setting at fault."""


def read_variables(known: Collection[str]) -> dict[str, str]:
    """Return the `known` settings that are set. The environment overrides `.env`."""
    saved, given = dict(_read_env_file()), {}
    _refuse_misspelled_prefixes(saved, known)
    _pass_to_libraries(saved)
    for variable, value in [*saved.items(), *os.environ.items()]:
        prefix, _, name = variable.lower().partition("_")
        if name in known and re.fullmatch(r"\W+authsrv", prefix):
            raise SettingsError(f"{variable!a}: is not a setting. Remove what is before AUTHSRV_.")
        if prefix != "authsrv" or not value:
            continue
        if name in known:
            # A secret may contain `${x}`. In other settings, it is a variable left unexpanded.
            find = _VARIABLE.fullmatch if _SECRET.search(name) else _VARIABLE.search
            if find(value):
                raise SettingsError(f"{variable}: $… is not expanded. Write the value out.")
            given[name] = value
        elif name not in _GUARD_NAMES and not _KUBERNETES.match(f"{name}={value}"):
            advice = "Remove it, or see docs/reference/settings.md."
            if meant := get_close_matches(name, known, 1):
                advice = f"Did you mean AUTHSRV_{meant[0].upper()}?"
            raise SettingsError(f"{variable}: is not a setting. {advice}")
    return given


def as_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('must be JSON, such as {"8453": "https://rpc.example.com"}') from None


def as_list(value: object) -> object:
    return re.findall(r"[^\s,\[\]\"']+", value) if isinstance(value, str) else value


def as_names(value: object) -> object:
    return as_list(value.lower() if isinstance(value, str) else value)


def _refuse_misspelled_prefixes(variables: Collection[str], known: Collection[str]) -> None:
    for variable, name in product(variables, known):
        prefix = variable.lower().removesuffix(name)
        is_close = variable.lower().endswith(name) and get_close_matches(prefix, [_PREFIX], 1, 0.85)
        if is_close and not prefix.startswith(_PREFIX):
            raise SettingsError(
                f"{variable}: is not a setting. Did you mean AUTHSRV_{name.upper()}?"
            )


def _pass_to_libraries(saved: Mapping[str, str]) -> None:
    for variable, value in saved.items():
        if value and _FOR_LIBRARIES.fullmatch(variable):
            os.environ.setdefault(variable, value)
    # OpenSSL would pass over a missing file in silence.
    if (file := saved.get("SSL_CERT_FILE")) and not Path(file).is_file():
        raise SettingsError(f"SSL_CERT_FILE: there is no file at {file}")


def _read_env_file() -> Iterator[tuple[str, str]]:
    if not (Path(".env").is_file() or Path(".env").is_fifo()):
        return
    try:
        lines = dotenv_lines()
    except UnicodeDecodeError:
        raise SettingsError(".env: save this file as UTF-8") from None
    except OSError as error:
        raise SettingsError(f".env: {error.strerror}") from None
    for line in lines:
        if fault := _fault_in(line):
            text = line.original.string
            number = line.original.line + text.removesuffix(text.lstrip()).count("\n")
            raise SettingsError(f".env: line {number} {fault}")
        if line.key and line.value is not None:
            yield line.key, line.value


def _fault_in(line: Binding) -> str | None:
    if line.key is None and not line.error:  # a comment, or blank
        return None
    if line.error or line.key is None or line.value is None:
        return "is not NAME=value"
    if not _NAME.fullmatch(line.key):
        stray = re.sub(_NAME, "", line.key)[0]  # it may be invisible, so it is shown escaped
        return f"is not NAME=value: its name has {stray!a} in it"
    if _SETTING.search(line.value):
        return "has another setting inside its value. Is a line break or a quote missing?"
    return None
