"""The 30-day limit: alone, beside the daily one, and wherever it is set and shown."""

from datetime import datetime, timedelta

from tests.support.actors import words
from tests.support.admin import Admin, key_for, mail_to
from tests.support.bulk import prune_up_to_now
from tests.support.keys import complete, enable_onboarding, import_keys, old_key, start_by_email
from tests.support.marks import both_databases, sqlite_only
from tests.support.writes import ASK, OVER, OVER_MONTHLY, Trader, verdict

pytestmark = sqlite_only


def refusal(key, amount):
    refused = key.ask(amount)
    retry_at = refused.get("retry_at") and datetime.fromisoformat(refused["retry_at"])
    return refused["code"], refused["remaining_usd"], retry_at


def agent_page(key):
    return key.owner.get(f"/agents/{key.agent_id}")


@both_databases
def test_it_rolls_and_a_refusal_says_when_the_write_fits_both_limits(site, ada):
    key, began = Trader.unattended(ada, monthly_limit="250"), site.clock()
    for _ in range(2):
        assert key.tries("90") == "run"
        site.clock.advance(days=10)
    assert refusal(key, "71") == (OVER_MONTHLY, "70.00", began + timedelta(days=30))
    assert refusal(key, "101") == (OVER, "70.00", None)  # no day has room for it

    assert key.tries("50") == "run"
    assert refusal(key, "60") == (OVER_MONTHLY, "20.00", began + timedelta(days=30))
    message = key.ask("60")["message"]
    assert "$50.00 left of this agent's $100.00 for 24 hours and the $20.00 left" in message

    site.clock.advance(days=10, hours=-1)
    assert key.tries("20") == "run"
    assert refusal(key, "90") == (OVER, "0.00", site.clock() + timedelta(days=1))
    site.clock.advance(hours=1, microseconds=-1)
    assert key.tries("80") == OVER_MONTHLY
    site.clock.advance(microseconds=1)
    assert key.tries("80") == "run"


def test_it_holds_with_no_daily_limit_but_never_shuts_out_an_exit(ada):
    key = Trader.with_key(ada, monthly_limit="50")
    first, second = key.approved("30"), key.ask("31", arguments={"n": 2})
    page = f"/approvals/{second['write_id']}"
    assert "will not fit in the 30-day limit" in words(ada.get(page))
    assert key.confirms(first, "30") == "run"
    assert "30-day limit $20.00 of $50.00 left" in words(ada.get(page))
    assert "$20.00 that is left of the agent's 30-day limit" in words(ada.get(page))
    assert refusal(key, "51") == (OVER_MONTHLY, "20.00", None)

    key.change(confirm="never", daily_limit="500")
    asked = key.ask("21", exit=True)
    assert (verdict(asked), asked["confirm"]) == (ASK, "site")
    assert "over the agent's 30-day limit" in words(ada.get(f"/approvals/{asked['write_id']}"))
    key.decide(asked)
    assert key.confirms(asked, "21", exit=True) == "run"


@both_databases
def test_a_write_of_weeks_ago_can_be_settled_and_then_reported(site, ada):
    key, admin = Trader.unattended(ada, monthly_limit="100"), Admin(site)
    old = key.ask("40")
    site.clock.advance(days=20)
    key.ask("10")
    admin.call("POST", f"/writes/{old['write_id']}/outcome", {"outcome": "not_run"})
    assert key.remaining() == "90.00"
    key.report(old, "succeeded", amount_usd="55")
    assert key.remaining() == "35.00"
    site.clock.advance(days=10)
    assert key.remaining() == "90.00"


def test_a_write_under_a_clock_that_was_a_year_ahead_counts_for_30_days(site, ada):
    key = Trader.unattended(ada, monthly_limit="100")
    site.clock.advance(days=365)
    key.ask("60")
    site.clock.advance(days=-365)
    assert refusal(key, "41") == (OVER_MONTHLY, "40.00", site.clock() + timedelta(days=30))
    prune_up_to_now(site)
    site.clock.advance(days=29)
    assert key.remaining() == "40.00"
    site.clock.advance(days=1, minutes=1)
    assert key.remaining() == "100.00"


def test_only_someone_who_saw_it_can_loosen_it(site, ada, app):
    key = Trader.unattended(ada)
    agent, path = {"agent_id": key.agent_id}, f"/agents/{key.agent_id}/limit"
    old_tabs = [ada.form(agent_page(key), "Save"), ada.form(key.page(), "Save")]
    mail_to(site)
    saved = ada.form(agent_page(key), "Save").submit(monthly_limit="$60")
    assert "Most per 30 days is now $60.00." in words(saved)
    [mail] = mail_to(site)
    assert "Most per 30 days: $60.00 (was no limit)" in mail

    for tab in old_tabs:
        tab.submit()
        assert tab.submit(monthly_limit="70").status_code == 409
    assert ada.post(path, monthly_limit="70").status_code == 409
    assert "is now $90.00" in words(ada.post(path, daily_limit="90"))
    Trader.with_app(ada, app, **agent)
    Trader.with_key(ada, **agent)
    assert key.remaining() == "60.00"

    raised = ada.form(ada.get("/keys/new"), "Create key")
    raised.submit(scope="mcp:trade", label="Second", monthly_limit="70", **agent)
    assert key.remaining() == "70.00"
    assert "30-day limit changed: $70.00 in 30 days" in words(ada.get("/activity"))

    site.clock.advance(minutes=11)
    assert ada.form(agent_page(key), "Save").submit(monthly_limit="").url.path == "/login"
    ada.form(agent_page(key), "Save").submit(monthly_limit="65")
    assert key.remaining() == "65.00"


def test_pages_show_it_beside_the_daily_one(site, ada):
    key = Trader.unattended(ada, monthly_limit="250")
    key.ask("90")
    site.clock.advance(days=2)
    key.ask("5")
    assert "Last 30 days Spent $95.00 Remaining $155.00" in words(agent_page(key))
    for path, text in (
        ("/agents", "Up to $100.00 a day and $250.00 in 30 days"),
        ("/connections", "$100 a day, $250 in 30 days"),
        (f"/connections/{key.id}", "$95.00 of $250.00 in 30 days"),
        (f"/connections/{key.id}", "$100.00 a day and $250.00 in 30 days."),
        ("/activity", "$100.00 a day, $250.00 in 30 days"),
        ("/keys/new", "Now $250.00 for"),
    ):
        assert text in words(ada.get(path))


def test_the_admin_api_sets_keeps_and_lifts_it(site):
    admin, terms = Admin(site), key_for(scope="mcp:trade", daily_limit=10, monthly_limit=50)
    path = f"/connections/{admin.post('/keys', **terms)['id']}"
    raising = admin.call("POST", "/keys", terms | {"monthly_limit": 51})
    assert (raising.status_code, "monthly_limit: " in raising.text) == (409, True)
    assert admin.ok("PATCH", path, {"daily_limit": 9})["monthly_limit"] == "50.00"
    mail_to(site)
    assert admin.ok("PATCH", path, {"monthly_limit": None})["monthly_limit"] is None
    [mail] = mail_to(site)
    assert "Most per 30 days: no limit (was $50.00)" in mail


def test_commands_set_it_for_imported_and_onboarded_keys(site, ada):
    def left(key):
        return site.resource.write(key, "1000").json()["remaining_usd"]

    first, second, trade = old_key(), old_key(), ("--scope", "mcp:trade")
    import_keys(site, [(first, "a1", ada.email)], *trade, "--monthly-limit", "50")
    import_keys(site, [(second, "a1", ada.email)], *trade, "--monthly-limit", "60")
    assert left(second) == "50.00"
    assert site.cli("key", "edit", "--monthly-limit", "70").exit_code == 0
    assert left(first) == "70.00"

    enable_onboarding(site, *trade, "--daily-limit", "90", "--monthly-limit", "80")
    answer, terms = start_by_email(site)
    assert "up to $90.00 a day and $80.00 in 30 days" in " ".join(terms.split())
    assert left(complete(site, answer).json()["agent_api_key"]) == "80.00"


def test_a_requests_page_names_the_limit_that_its_call_will_be_refused_by(ada):
    key = Trader.with_key(ada, daily_limit="60", monthly_limit="80")
    asked = key.ask("50", arguments={"n": 2})
    assert key.confirms(key.approved("60"), "60") == "run"
    assert "$20.00 that is left of the agent's 30-day limit" in words(
        ada.get(asked["approval_url"])
    )
    assert key.confirms(asked, "50", arguments={"n": 2}) == OVER_MONTHLY
