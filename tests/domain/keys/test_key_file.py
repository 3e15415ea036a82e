"""Reading a file of keys as databases and spreadsheets write it."""

import base64
from datetime import UTC, datetime

import pytest

from authsrv.core.errors import RequestError
from authsrv.core.secrets import digest
from authsrv.domain.keys.key_file import MAX_ROWS, read_key_file
from authsrv.domain.resources.models import DEFAULT_SCOPES

KEY = "sk-4f9a1c7e2b8d3f6a0e5c9b1d7a3e"
DIGEST = digest(KEY)
CLEAN = f"key,agent_id,owner\n{KEY},a1,email:ada@example.com\n"
ADDRESS = "0x" + "aB" * 20


def read(text, *ignored):
    return read_key_file(text, DEFAULT_SCOPES, "mcp:read", ignored)


def row_with(**cells):
    cells = {"key": KEY, "agent_id": "a1", "owner": "ada@example.com", **cells}
    return read(",".join(cells) + "\n" + ",".join(f'"{cell}"' for cell in cells.values()))[0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Keys, as of Monday\n\n" + CLEAN + ",,\n\n",
        f'"Owner Email","Agent ID","API Key",\n"Ada@Example.com", "a1", "{KEY}",',
        f"id,key,agentId,owner,label,expires_at,created_at\n7,{KEY},a1,ada@example.com,NULL,\\N,x",
    ],
)
def test_other_exports_read_like_the_clean_one(text):
    (row,), (clean,) = read(text), read(CLEAN)
    assert row.line == next(n for n, line in enumerate(text.split("\n"), 1) if KEY in line)
    for field in ("digest", "agent_id", "owner", "label", "scope", "expires_at"):
        assert getattr(row, field) == getattr(clean, field)


@pytest.mark.parametrize(
    "spelt",
    [
        DIGEST.hex(),
        DIGEST.hex().upper(),
        "\\x" + DIGEST.hex(),
        base64.b64encode(DIGEST).decode(),
        base64.urlsafe_b64encode(DIGEST).decode().rstrip("="),
    ],
)
def test_a_digest_stands_for_its_key(spelt):
    row = row_with(key="", key_sha256=spelt)
    assert (row.digest, row.hint) == (DIGEST, None)


def test_a_key_that_looks_like_a_digest_is_still_a_key():
    assert row_with(key=DIGEST.hex()).digest == digest(DIGEST.hex())


@pytest.mark.parametrize(
    "spelt",
    [
        "2030-12-31",
        "2030/12/31",
        "2031-01-01 00:00:00",
        "2031-01-01 00:00:00 UTC",
        "2031-01-01 02:00:00.000+02",
        "2031-01-01T00:00:00Z",
        "1924992000",
        "1924992000000",
    ],
)
def test_an_expiry_is_read_in_its_unambiguous_forms(spelt):
    assert row_with(expires_at=spelt).expires_at == datetime(2031, 1, 1, tzinfo=UTC)


def test_owners_and_scopes_are_read_as_they_are_stored_elsewhere():
    assert row_with(owner=ADDRESS).owner == f"wallet:{ADDRESS.lower()}"
    assert row_with(owner="google:AbC").owner == "google:AbC"
    assert row_with(scope="{mcp:trade,mcp:read}").scope == "mcp:trade"


@pytest.mark.parametrize(
    ("cells", "says"),
    [
        ({"key": "sk-4f9a1c7e2b8d"}, "could be guessed"),
        ({"key": "sk-" + "x" * 40}, "could be guessed"),
        ({"key": KEY[:16] + "*" * 16}, "must be whole"),
        ({"key": f"Bearer {KEY}"}, "must be whole"),
        ({"key": ""}, "Give a key"),
        ({"key": "", "key_sha256": KEY}, "hex or base64"),
        ({"key": "", "key_sha256": digest("").hex()}, "empty key"),
        ({"key_sha256": digest("other").hex()}, "not the SHA-256"),
        ({"label": f"was {KEY}"}, "an id or a name"),
        ({"agent_id": ""}, "agent_id"),
        ({"agent_id": "1.23457E+17"}, "as text"),
        ({"owner": KEY}, "Give the owner"),
        ({"scope": KEY}, "mcp:read, mcp:trade"),
        ({"scope": "setup"}, "mcp:read, mcp:trade"),
        ({"expires_at": "01/02/2031"}, "year first"),
        ({"expires_at": KEY}, "year first"),
        ({"label": "two\nlines"}, "does not end"),
    ],
)
def test_a_bad_cell_is_named_by_its_line_and_never_quoted(cells, says):
    with pytest.raises(RequestError, match=f"Line 2: .*{says}") as refused:
        row_with(**cells)
    assert KEY[3:11] not in refused.value.message


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "header line"),
        (f"{KEY},a1,ada@example.com", "header line"),
        ("key,agent_id,owner\n", "0 rows"),
        ("key,agent_id\n", "column named owner"),
        ("key,agent_id,email,wallet\n", "Two columns give the owner"),
        (CLEAN + CLEAN.splitlines()[1], "Line 3: The same key is on line 2"),
        (CLEAN.strip() + ",revoked", "Line 2: A cell has no column name"),
        (CLEAN + "```", "Line 3: It has only one cell"),
        (CLEAN + "x\n" * MAX_ROWS, "100,001 rows"),
        (CLEAN + "\n" * 1_100_000, "too many lines"),
        (CLEAN + "x," * 60_000, "Line 3: A line can have 100,000 characters"),
        (CLEAN + "x\n" * 25, "Line 22: .*\nAnd 5 more"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_the_cause(text, says):
    with pytest.raises(RequestError, match=says) as refused:
        read(text)
    assert KEY not in refused.value.message


def test_a_column_that_might_mark_dead_keys_is_skipped_only_on_request():
    text = f"key,agent_id,owner,Revoked At\n{KEY},a1,ada@example.com,"
    with pytest.raises(RequestError, match="The column Revoked At"):
        read(text)
    assert len(read(text, "revoked_at")) == 1
