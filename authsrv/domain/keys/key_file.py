"""Reading an operator's CSV file of existing keys.

No message quotes a cell: with columns out of order, any cell could be a key.
"""

import base64
import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice, zip_longest
from typing import NamedTuple, TypeVar

from authsrv.core.errors import RequestError
from authsrv.core.secrets import digest
from authsrv.domain.accounts.users import is_user_id, parse_identity, spell_out
from authsrv.domain.agents.agents import check_agent_id, parse_agent_name
from authsrv.domain.connections.limit_fields import end_of_day
from authsrv.domain.keys.minting import KeySecret, parse_label
from authsrv.domain.resources.models import Scopes

MAX_MEGABYTES = 50
MAX_ROWS = 100_000
MIN_KEY_LENGTH = 24

_NAMES = {
    "key": ("key", "apikey", "agentkey", "agentapikey", "token"),
    "key_sha256": ("keysha256", "sha256", "apikeysha256", "tokensha256"),
    "agent_id": ("agentid",),
    "owner": ("owner", "identity", "owneridentity", "owneremail", "email", "ownerwallet", "wallet"),
    "label": ("label", "keylabel", "keyname"),
    "scope": ("scope", "scopes"),
    "expires_at": ("expiresat", "expires", "expiry"),
    "agent_name": ("agentname",),
}
_COLUMNS = {name: column for column, names in _NAMES.items() for name in names}
# Any other column stops the import: it may say that a key is revoked, or when it expires.
_IGNORED_COLUMNS = ("id", "keyid", "createdat", "updatedat", "lastusedat", "note", "notes")
_NULLS = {"NULL", "null", "\\N", "None", "N/A", "NA"}
_HEADER_WITHIN = 20
_FAULTS_SHOWN = 20
_MAX_LINES = 1_100_000  # a spreadsheet may save all of its 1,048,576 rows, although they are empty
_MAX_LINE = 100_000
_SEPARATORS = ",;\t|"


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    digest: bytes
    hint: str | None
    agent_id: str
    owner: str
    label: str
    scope: str
    expires_at: datetime | None
    agent_name: str | None


class _Record(NamedTuple):
    """A line that has been split, but not yet read."""

    line: int
    cells: list[str]


Line = TypeVar("Line", Row, _Record)
Result = TypeVar("Result")


class BadLines(RequestError):
    def __init__(self, faults: Sequence[str]) -> None:
        super().__init__("\n".join(["Nothing was imported.", *faults]))
        self.faults = faults


def each_row(rows: Iterable[Line], check: Callable[[Line], Result]) -> list[Result]:
    """Check every line before refusing, so that one run names many faults."""
    results, faults = [], []
    for row in rows:
        try:
            results.append(check(row))
        except RequestError as refusal:
            faults.append(f"Line {row.line}: {refusal.message}")
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"And {len(faults) - _FAULTS_SHOWN:,} more."]
    if faults:
        raise BadLines(faults)
    return results


def read_key_file(
    text: str, scopes: Scopes, default_scope: str, ignored: Collection[str] = ()
) -> list[Row]:
    lines = text.split("\n", _MAX_LINES)
    if len(lines) > _MAX_LINES:
        raise RequestError(
            f"The file has too many lines. Import up to {MAX_ROWS:,} rows at a time."
        )
    for number, line in enumerate(lines, 1):
        if len(line) > _MAX_LINE:
            raise RequestError(f"Line {number}: A line can have {_MAX_LINE:,} characters.")
    header_line, header, records = _find_header(lines)
    columns = _read_header(header, ignored)
    first_lines: dict[bytes, int] = {}

    def read(record: _Record) -> Row:
        line, cells = record
        if len(cells) == 1:
            raise RequestError(
                "It has only one cell. Remove it, or separate its cells as in the header."
            )
        if any(cell and not name for cell, name in zip_longest(cells, header)):
            raise RequestError(
                "A cell has no column name above it. Quote cells that hold a separator."
            )
        named = {c: cell for c, cell in zip(columns, cells, strict=False) if cell not in _NULLS}
        row = _read_row(line, named, scopes, default_scope)
        if (first := first_lines.setdefault(row.digest, line)) != line:
            raise RequestError(f"The same key is on line {first}.")
        return row

    # Count before parsing, which is slow and takes several times the memory.
    count = sum(bool(line.strip(f'{_SEPARATORS}" \r')) for line in lines[header_line:])
    if not 0 < count <= MAX_ROWS:
        raise RequestError(f"The file has {count:,} rows. Import 1 to {MAX_ROWS:,} at a time.")
    return each_row((record for record in records if any(record.cells)), read)


def _records(lines: Sequence[str], separator: str) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            # A quote left open would swallow the keys on the lines after it.
            if reader.line_num > line:
                raise RequestError(f"Line {line}: A quoted cell does not end on this line.")
            yield _Record(line, [cell.strip() for cell in cells])
            line += 1
    except csv.Error:
        raise RequestError(f"Line {line}: This cannot be read as CSV.") from None


def _find_header(lines: Sequence[str]) -> tuple[int, list[str], Iterator[_Record]]:
    """Return the header's line number, its cells, and the records below it."""
    for separator in _SEPARATORS:
        records = _records(lines, separator)
        for line, cells in islice(records, _HEADER_WITHIN):
            if len({_COLUMNS.get(_normalize(cell)) for cell in cells} - {None}) > 1:
                return line, cells, records
    raise RequestError("The file needs a header line, such as: key,agent_id,owner")


def _read_header(header: list[str], ignored: Collection[str]) -> list[str]:
    """Return the column name of each header cell, or "" for one that is not read."""
    skipped = {"", *_IGNORED_COLUMNS, *map(_normalize, ignored)}
    columns = []
    for number, name in enumerate(header, 1):
        column = "" if _normalize(name) in skipped else _COLUMNS.get(_normalize(name))
        if column is None:
            shown = name if len(name) < MIN_KEY_LENGTH else f"number {number}"
            raise RequestError(
                f"The column {shown} is none of {', '.join(_NAMES)}. Rename it, or pass --ignore"
                " with its name if it does not say which keys are still good."
            )
        if column and column in columns:
            raise RequestError(
                f"Two columns give the {column}. Pass --ignore with the name of one."
            )
        columns.append(column)
    for needed in (["key", "key_sha256"], ["agent_id"], ["owner"]):
        if not set(needed) & set(columns):
            raise RequestError(f"The file needs a column named {' or '.join(needed)}.")
    return columns


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _read_row(line: int, cells: Mapping[str, str], scopes: Scopes, default_scope: str) -> Row:
    key, given = cells.get("key"), cells.get("key_sha256", "")
    agent_id, label, name = cells.get("agent_id", ""), cells.get("label"), cells.get("agent_name")
    secret = read_key(key, stored=[agent_id, label, name]) if key else read_digest(given)
    if key and given and read_digest(given).digest != secret.digest:
        raise RequestError("key_sha256 is not the SHA-256 digest of the key.")
    return Row(
        line=line,
        digest=secret.digest,
        hint=secret.hint,
        agent_id=_read_agent_id(agent_id),
        owner=read_owner(cells.get("owner", "")),
        label=parse_label(label or "Imported key"),
        scope=_read_scope(cells.get("scope") or default_scope, scopes),
        expires_at=_read_expiry(cells.get("expires_at", "")),
        agent_name=parse_agent_name(name) if name else None,
    )


def read_key(key: str, stored: Iterable[str | None]) -> KeySecret:
    """Read a key to adopt. `stored` has the fields that are kept beside it, as plain text."""
    if not re.fullmatch(r"[!-~]{1,512}", key) or "***" in key or "..." in key:
        raise RequestError(
            "A key must be whole: up to 512 ASCII characters, with no space or mask."
        )
    if len(key) < MIN_KEY_LENGTH or len(set(key)) < 8:
        raise RequestError(
            f"The key could be guessed: it needs {MIN_KEY_LENGTH} characters, 8 of them different."
            " Give that agent a new one."
        )
    if any(key in text for text in stored if text):
        raise RequestError("The key is also in an id or a name, which would be stored and shown.")
    return KeySecret.of(key)


def read_digest(text: str) -> KeySecret:
    if found := re.fullmatch(r"(?i)(?:\\{1,2}x|0x|sha256:)?([0-9a-f]{64})", text):
        read = bytes.fromhex(found[1])
    elif re.fullmatch(r"[A-Za-z0-9+/_-]{43}=?", text):
        read = base64.urlsafe_b64decode(text[:43] + "=")
    else:
        raise RequestError("Give a key, or in key_sha256 its SHA-256 digest in hex or base64.")
    if read == digest(""):
        raise RequestError("key_sha256 is the digest of an empty key.")
    return KeySecret(read)


def _read_agent_id(text: str) -> str:
    if re.fullmatch(r"[0-9]+[.,](0+|[0-9]+[eE]\+[0-9]+)", text):
        raise RequestError("The agent_id was rewritten as a decimal number. Export it as text.")
    return check_agent_id(text)


def read_owner(text: str) -> str:
    try:
        return parse_identity(spell_out(text))
    except RequestError:
        raise RequestError(
            "Give the owner as an email or wallet address, google:<sub> or external:<subject>."
        ) from None


def read_owner_or_user(text: str) -> str:
    """As `read_owner`, but a user's id is taken too."""
    return text.strip() if is_user_id(text.strip()) else read_owner(text)


def _read_scope(text: str, scopes: Scopes) -> str:
    """Read one scope, or a list as SQL or JSON writes it, and return the highest."""
    return scopes.highest_of(set(re.findall(r"""[^\s,;|{}\[\]"']+""", text)))


def _read_expiry(text: str) -> datetime | None:
    if text.lower() in ("", "never", "infinity") or text.startswith("9999-"):
        return None
    if re.fullmatch(r"[0-9]{10}([0-9]{3})?", text):  # Unix seconds or milliseconds
        return datetime.fromtimestamp(int(text[:10]), UTC)
    try:
        moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        return moment if len(text) > len("2030-12-31") else end_of_day(moment.date())
    except (ValueError, OverflowError):
        raise RequestError(
            "Write expires_at with the year first, such as 2030-12-31 or 2030-12-31T18:00:00Z."
        ) from None
