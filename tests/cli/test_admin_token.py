import json

from tests.support.marks import sqlite_only

pytestmark = sqlite_only


def test_a_token_is_shown_once_and_stored_as_a_digest(site, tmp_path):
    token = site.records("admin-token", "add", " backend ", "--read-only")["token"]
    [listed] = site.records("admin-token", "list")
    assert (listed["name"], listed["access"]) == ("backend", "read-only")
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("authsrv.db*"))
    assert b"backend" in stored
    assert token.encode() not in stored


def test_a_name_always_means_one_token(site):
    site.records("admin-token", "add", "backend")
    for _ in range(2):
        assert site.cli("admin-token", "revoke", "backend").exit_code == 0
    assert "has had the name" in site.cli("admin-token", "add", "backend").stderr
    kinds = [json.loads(line)["kind"] for line in site.cli("events").stdout.splitlines()]
    assert kinds[-2:] == ["admin_token.added", "admin_token.revoked"]


def test_mistakes_are_named(site):
    assert "not both" in site.cli("admin-token", "add", "x", "--login", "--read-only").stderr
    assert "Enter a name" in site.cli("admin-token", "add", " ").stderr
    assert "No admin token is named" in site.cli("admin-token", "revoke", "x").stderr
    assert site.records("admin-token", "list") == []
