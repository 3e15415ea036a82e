"""Nothing that is being made while everyone is revoked outlives the command."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from authsrv.domain.connections import issue
from tests.support.bulk import crashing_after
from tests.support.keys import enable_onboarding, keys_api, onboard


@pytest.mark.parametrize("by", ["page", "bootstrap token"])
def test_a_key_that_is_being_made_is_revoked_too(site, ada, monkeypatch, by):
    enable_onboarding(site)
    bootstrap, check_merged = onboard(site)["bootstrap_token"], issue.check_merged
    with ThreadPoolExecutor() as pool:

        def revoke_all_first(*arguments, **options):
            wait([pool.submit(site.cli, "user", "revoke-all", "--yes")], timeout=0.5)
            return check_merged(*arguments, **options)

        monkeypatch.setattr(issue, "check_merged", revoke_all_first)
        key = (
            ada.create_key() if by == "page" else keys_api(site, bootstrap).json()["agent_api_key"]
        )
    assert not site.resource.accepts(key)


def test_a_known_browser_is_forgotten_before_the_batches_reach_it(site, ada):
    for _ in range(5):
        site.person().post("/login", email=ada.email)
    with crashing_after(1):
        site.cli("user", "revoke-all", "--yes")
    ada.csrf_token = None
    assert ada.post("/login", email=ada.email).status_code == 429
