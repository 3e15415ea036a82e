"""When the operator's API fails during onboarding, the same request can be sent again."""

import pytest
from flask import Response, request

from authsrv.domain.ownership import picker
from tests.support.accounts import accounts
from tests.support.admin import Admin
from tests.support.backend import ExampleBackend
from tests.support.chain import Key
from tests.support.keys import complete, enable_onboarding, refusal, start_by_email, start_by_wallet
from tests.support.marks import pooled_too, sqlite_only
from tests.support.site import in_parallel


class LosingBackend(ExampleBackend):
    """Carries out each call to the path `losing`, and then answers 502."""

    losing = None

    def __init__(self):
        super().__init__()
        self._app.after_request(self._lose)

    def _lose(self, response):
        if request.path == self.losing:
            return Response(status=502)
        return response


@pytest.fixture
def backend():
    with LosingBackend() as running:
        yield running


@pytest.fixture
def site(make_site, backend):
    site = make_site(agents_url=backend.url, agents_token=backend.token)
    enable_onboarding(site)
    return site


@pooled_too
def test_an_api_that_is_down_leaves_no_account_and_the_proof_still_works(site, backend):
    answers = [start_by_email(site)[0], start_by_wallet(site, Key())[0]]
    with backend.down():
        assert {complete(site, answer).status_code for answer in answers * 6} == {503}
    assert accounts(site) == []

    site.clock.advance(minutes=5)
    for answer in answers:
        replies = in_parallel(*[lambda answer=answer: complete(site, answer)] * 3)
        assert sorted(reply.status_code for reply in replies) == [200, 400, 400]
    assert len(backend.agents) == 2


@sqlite_only
@pytest.mark.parametrize("call", ["/create", "/owners"])
def test_a_lost_reply_makes_no_second_agent(site, backend, monkeypatch, call):
    monkeypatch.setattr(picker, "CATCH_UP", 0.1)
    answer, _ = start_by_email(site, agent_name="Bot")
    backend.losing = call
    assert complete(site, answer).status_code == 503
    [made] = backend.agents

    backend.losing = None
    site.clock.advance(minutes=5)
    onboarded = complete(site, answer).json()
    assert [onboarded["agent_id"]] == [*backend.agents] == [made]
    assert site.resource.accepts(onboarded["agent_api_key"])
    assert refusal(complete(site, answer)) == (400, "invalid_challenge")


@sqlite_only
@pytest.mark.parametrize("lost", [None, "/create", "/owners"])
def test_the_agents_creation_is_recorded_once(site, backend, monkeypatch, lost):
    monkeypatch.setattr(picker, "CATCH_UP", 0.1)
    answer, _ = start_by_email(site)
    if lost:
        backend.losing = lost
        assert complete(site, answer).status_code == 503
        backend.losing = None
        site.clock.advance(minutes=5)
    agent_id = complete(site, answer).json()["agent_id"]
    events = Admin(site).get("/events", user="bot@example.com")["events"]
    assert [one["agent_id"] for one in events if one["kind"] == "agent.created"] == [agent_id]


@sqlite_only
def test_a_retry_never_takes_an_agent_that_was_there_before(site, backend):
    backend.put("funded", "email:bot@example.com", name="Bot")
    answer, _ = start_by_email(site, agent_name="Bot")
    backend.losing = "/create"
    assert complete(site, answer).status_code == 503

    backend.losing = None
    backend.put("bought", "email:bot@example.com", name="Atlas")
    site.clock.advance(minutes=5)
    assert complete(site, answer).json()["error_description"].endswith("an agent named Bot.")
