import re
from datetime import timedelta

from sqlalchemy import insert, select

from authsrv.domain.connections.models import Connection, EndReason
from authsrv.domain.connections.revoke import end_connections
from authsrv.web.portal.paging import SIZE
from tests.support.actors import App, words
from tests.support.marks import sqlite_only
from tests.support.pages import pinned_app
from tests.support.passkeys import finish_step
from tests.support.statements import statements_of

REASONS = {
    EndReason.REVOKED: "You revoked it.",
    EndReason.REVOKED_BY_APP: "gave up its access",
    EndReason.REVOKED_BY_OPERATOR: "authsrv revoked it.",
    EndReason.REPLACED: "You replaced it",
    EndReason.EXPIRED: "It expired.",
    EndReason.CODE_REPLAYED: "code was used twice",
    EndReason.REFRESH_REPLAYED: "refresh token was used again",
    EndReason.OWNER_CHANGED: "changed owner",
    EndReason.AGENT_GONE: "no longer exists",
    EndReason.AGENT_ARCHIVED: "You archived the agent.",
    EndReason.IDENTITY_UNLINKED: "You unlinked",
    EndReason.ACCOUNT_SECURED: "You secured your account.",
    EndReason.ACCOUNT_DISABLED: "was disabled",
    EndReason.ACCOUNT_DELETED: "was deleted",
    EndReason.CLIENT_BLOCKED: "blocked this app",
    EndReason.RESOURCE_REMOVED: "server was removed",
}


def listed(html):
    """The ids of the live connections in a page, or in a part of one."""
    return re.findall(r'action="/connections/(\w+)/revoke"', html)


def groups(reply):
    """The connections under each heading."""
    sections = re.findall(r"<section>.*?<h2>(.*?)</h2>(.*?)</section>", reply.text, re.S)
    return {re.sub("<.*?>", "", heading).strip(): listed(rows) for heading, rows in sections}


def scope_of(site, connected):
    return site.resource.introspect(connected.access).json()["scope"]


@sqlite_only
def test_with_nothing_connected_the_page_says_how_to_connect(site, ada):
    text = words(ada.get("/"))
    assert "Nothing is connected" in text
    assert site.resource.url in text


def test_a_connection_shows_its_agent_access_server_and_times(site, ada, app):
    connected = app.connect(ada)
    site.clock.advance(minutes=30)
    ada.sign_in()
    key = ada.create_key(agent_id=connected.agent_id, scope="mcp:trade")
    site.clock.advance(minutes=5)

    text = words(ada.get("/connections"))
    assert (
        "Chat Read only The app's own name, not verified Acts for Atlas at mcp.example.com"
        " Connected 35 minutes ago · Last used 35 minutes ago"
    ) in text
    assert (
        "Script Read and trade Acts for Atlas at mcp.example.com"
        f" Key ending in {key[-4:]} · Connected 5 minutes ago · Never used"
    ) in text
    own_page = words(ada.get(f"/connections/{connected.id}"))
    assert "It can see Atlas's balances. It cannot trade." in own_page


def test_apps_are_grouped_by_what_is_verified_and_never_by_name(site, ada):
    verified = pinned_app(site, "Chat", "chat.example.com")
    local = "http://localhost/callback"
    added = site.records("client", "add", "--name", "Chat", "--redirect-uri", local, "--public")
    apps = [
        verified,
        site.register(client_name="Chat", redirect_uris=[verified.redirect_uri]),
        site.register(client_name="Chat", redirect_uris=[local]),
        App(site, added["client_id"], local),
        site.register(client_name="Another name", redirect_uris=[local]),
        verified,
    ]
    ids = [app.connect(ada).id for app in apps]

    page = ada.get("/connections")
    assert groups(page) == {
        "Verified: chat.example.com": [ids[5], ids[0]],
        "chat.example.com (not verified)": [ids[1]],
        "An app on your device": [ids[4], ids[2]],
        "An app on your device Added by authsrv": [ids[3]],
    }
    assert words(page).count("The app's own name, not verified") == 3


def test_revoking_one_then_an_agents_then_all(site, ada, app):
    one = app.connect(ada)
    two = app.connect(ada, agent_id=one.agent_id)
    other = app.connect(ada, agent_name="Borealis")
    bobs = app.connect(site.sign_in("bob@example.com"))

    def working():
        return [each for each in (one, two, other, bobs) if site.resource.accepts(each.access)]

    assert ada.post("/connections/revoke").status_code == 400
    assert "Revoke 2 for Atlas" in words(ada.get("/connections"))
    for _ in range(2):
        assert "“Chat” no longer has access." in words(
            ada.post(f"/connections/{one.id}/revoke", decision="allow")
        )
    assert working() == [two, other, bobs]
    assert "Revoked 1 connection." in words(
        ada.post("/connections/revoke", agent_id=one.agent_id, decision="allow")
    )
    assert working() == [other, bobs]
    assert "Nothing is connected" in words(ada.post("/connections/revoke", all=1, decision="allow"))
    assert working() == [bobs]


def test_an_expired_connection_is_listed_as_such_even_after_revoking_all(site, ada):
    ada.create_key(end_date=(site.clock() + timedelta(days=1)).date().isoformat())
    site.clock.advance(days=3)
    text = words(ada.post("/connections/revoke", all=1, decision="allow"))
    assert "Revoked 0 connections." in text
    assert "Recently ended Script for Atlas It expired." in text


def test_access_is_lowered_and_raised_from_the_list(site, ada, app):
    connected = app.connect(ada, scope="mcp:trade")
    change = f"/connections/{connected.id}/scope"
    assert "Lower to “Read only”" in words(ada.get("/connections"))
    site.clock.advance(minutes=11)

    lowered = ada.post(change, scope="mcp:read", page=1)
    assert lowered.url.path == "/connections"
    assert "Raise to “Read and trade”" in words(lowered)
    assert scope_of(site, connected) == "mcp:read"

    asked = ada.post(change, scope="mcp:trade", page=1)
    assert "Confirm that it's you" in words(asked)
    assert "Access from Read only to Read and trade" in words(asked)
    assert scope_of(site, connected) == "mcp:read"
    assert ada.post(change, scope="mcp:admin").status_code == 400
    assert finish_step(ada, asked).url.path == "/connections"
    assert scope_of(site, connected) == "mcp:read mcp:trade"


@sqlite_only
def test_every_ending_has_its_reason_in_the_list_and_in_the_history(site, ada, app):
    for ending in EndReason:
        connected = app.connect(ada, agent_name=ending.name)
        with site.node.session.begin() as db:
            end_connections(db, ending, site.clock(), Connection.id == connected.id)
        newest = words(ada.get("/connections")).partition("Recently ended")[2].split(" · ")[0]
        assert f"Chat for {ending.name} " in newest
        assert REASONS[ending] in newest
        assert words(ada.get(f"/connections/{connected.id}")).count(REASONS[ending]) == 2


def test_another_persons_connection_reads_like_a_missing_one(site, ada, app):
    adas = app.connect(ada, scope="mcp:trade")
    bob = site.sign_in("bob@example.com")

    def replies(connection_id):
        path = f"/connections/{connection_id}"
        changes = (
            bob.post(f"{path}/{change}", scope="mcp:read", end_date="2099-01-01")
            for change in ("scope", "limits", "revoke")
        )
        return [(reply.status_code, reply.text) for reply in (bob.get(path), *changes)]

    assert replies(adas.id) == replies("con_missing")
    assert {status for status, _ in replies(adas.id)} == {404}
    assert "Revoked 0" in words(
        bob.post("/connections/revoke", agent_id=adas.agent_id, decision="allow")
    )
    assert "Atlas" not in bob.get("/connections").text
    assert scope_of(site, adas) == "mcp:read mcp:trade"


def test_a_thousand_connections_are_paged_with_no_more_queries_than_one(site, ada, app):
    def load(**query):
        with statements_of(site) as statements:
            reply = ada.get("/connections", **query)
        return reply, len(statements)

    app.connect(ada)
    _, queries = load()
    for number in range(4):  # each with a client and an agent of its own
        site.register(redirect_uris=[f"https://{number}.example.com/back"]).connect(ada)
    with site.node.session.begin() as db:
        rows = db.execute(select(Connection.__table__)).mappings().all()
        copies = [{**rows[n % 5], "id": f"con_{n:03}"} for n in range(995)]
        db.execute(insert(Connection.__table__), copies)

    seen = []
    for number in range(1, 1000 // SIZE + 1):
        page, count = load(page=number)
        assert count == queries > 0
        assert ('rel="next"' in page.text) == (number < 1000 // SIZE)
        seen += listed(page.text)
    assert len(seen) == len(set(seen)) == 1000
    assert ada.post(f"/connections/{seen[SIZE]}/revoke", page=2).url.params["page"] == "2"
    assert "No more connections" in words(ada.get("/connections", page="9" * 30))
    for nonsense in ("0", "-1", "x"):
        assert listed(ada.get("/connections", page=nonsense).text) == seen[:SIZE]
