"""Nothing that is being made while everyone is revoked outlives the command."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from authsrv.domain.connections import issue
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.keys.key_file import read_key_file
from authsrv.domain.keys.key_import import import_keys
from authsrv.domain.resources.models import DEFAULT_SCOPES
from tests.support.bulk import crashing_after
from tests.support.keys import enable_onboarding, keys_api, old_key, onboard
from tests.support.marks import pooled_too

pytestmark = pooled_too


@pytest.mark.parametrize("by", ["page", "bootstrap token", "import"])
def test_a_key_that_is_being_made_is_revoked_too(site, ada, monkeypatch, by):
    enable_onboarding(site)
    bootstrap, store_connections = onboard(site)["bootstrap_token"], issue.store_connections
    with ThreadPoolExecutor() as pool:

        def revoke_all_first(*arguments, **options):
            wait([pool.submit(site.cli, "user", "revoke-all", "--yes")], timeout=0.5)
            return store_connections(*arguments, **options)

        monkeypatch.setattr(issue, "store_connections", revoke_all_first)
        if by == "page":
            key = ada.create_key()
        elif by == "import":
            rows = read_key_file(
                f"key,agent_id,owner\n{(key := old_key())},a1,bob@example.com",
                DEFAULT_SCOPES,
                "mcp:read",
            )
            import_keys(site.node, rows, site.resource.client_id, Limits())
        else:
            key = keys_api(site, bootstrap).json()["agent_api_key"]
    assert not site.resource.accepts(key)


def test_a_known_browser_is_forgotten_before_the_batches_reach_it(site, ada):
    for _ in range(5):
        site.person().post("/login", email=ada.email)
    with crashing_after(1):
        site.cli("user", "revoke-all", "--yes")
    ada.csrf_token = None
    assert ada.post("/login", email=ada.email).status_code == 429
