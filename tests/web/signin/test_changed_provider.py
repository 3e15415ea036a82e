"""A subject means one person only at one provider, so a change of provider needs a decision."""

from unittest import mock

import pytest
from sqlalchemy import delete

from authsrv.core.environment import SettingsError as SettingsError
from authsrv.domain.accounts.models import LoginProvider
from tests.support.accounts import accounts
from tests.support.google import CLIENT_ID
from tests.support.marks import sqlite_only
from tests.support.programs import free_port

OTHER = "http://127.0.0.1:9/other"  # never dialled
CLIENT = {"oidc_client_id": CLIENT_ID, "oidc_client_secret": "test-secret"}


@pytest.fixture
def first(make_site, google):
    """A site where someone has signed in through the provider."""
    site = make_site(oidc_issuer=google.issuer, **CLIENT)
    person = site.person()
    person.get(google.answer(person.post("/login/external").headers["Location"], sub="7"))
    assert accounts(site) == [["external:7"]]
    return site


def test_another_issuer_stops_the_start_until_the_operator_trusts_it(make_site, first, google):
    with pytest.raises(SettingsError, match="authsrv user trust-provider") as stopped:
        make_site(oidc_issuer=OTHER, **CLIENT)
    assert google.issuer in str(stopped.value)
    make_site(oidc_issuer=google.issuer, **CLIENT)  # going back needs nothing

    with mock.patch.dict(first.environment, AUTHSRV_OIDC_ISSUER=OTHER):
        assert "trust-provider" in first.cli("serve", "--port", free_port()).output
        assert first.cli("user", "trust-provider", "--yes").exit_code == 0
    assert accounts(make_site(oidc_issuer=OTHER, **CLIENT)) == [["external:7"]]
    assert "trust-provider" in first.cli("check").output  # its settings are now the stale ones


@sqlite_only
def test_so_does_any_other_source_of_subjects_even_after_a_time_with_none(make_site, first, google):
    make_site()
    for settings in (
        {"login_url": "https://dashboard.example.com/login"},
        {"oidc_issuer": google.issuer, "oidc_subject_claim": "oid", **CLIENT},
    ):
        with pytest.raises(SettingsError, match="same person"):
            make_site(**settings)


@sqlite_only
def test_the_provider_can_change_freely_while_no_account_depends_on_it(make_site, google):
    make_site(oidc_issuer=google.issuer, **CLIENT).sign_in("ada@example.com")
    assert accounts(make_site(oidc_issuer=OTHER, **CLIENT)) == [["email:ada@example.com"]]


@sqlite_only
def test_a_database_that_names_no_provider_takes_that_of_its_next_start(make_site, first, google):
    with first.node.session.begin() as db:
        db.execute(delete(LoginProvider))  # as release 0.2.0 left it
    make_site(oidc_issuer=google.issuer, **CLIENT)
    with pytest.raises(SettingsError, match="trust-provider"):
        make_site(oidc_issuer=OTHER, **CLIENT)
