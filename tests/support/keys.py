"""A headless agent's side of /api/v1, and an operator importing keys."""

import secrets

from sqlalchemy import select

from authsrv.domain.connections.models import Connection
from tests.support.actors import code_in
from tests.support.smtp import text_of


def enable_onboarding(site, *options, resource=None):
    result = site.cli("resource", "onboarding", (resource or site.resource).url, *options)
    assert result.exit_code == 0, result.output


def step(site, path, **body):
    return site.http.post(f"/api/v1/onboarding/{path}", json=body)


def start_by_email(site, email="bot@example.com", **fields):
    """The body that completes it, and the mail's text."""
    started = step(site, "email/start", email=email, **fields)
    assert started.status_code == 200, started.text
    mail = site.mailbox.wait_for(email, containing="Your code is")
    return {"challenge_id": started.json()["challenge_id"], "code": code_in(mail)}, text_of(mail)


def start_by_wallet(site, signer, chain_id=1, **fields):
    """The body that completes it, and the message that was signed."""
    started = step(site, "wallet/start", address=signer.address, chain_id=chain_id, **fields)
    assert started.status_code == 200, started.text
    challenge_id, message = started.json()["challenge_id"], started.json()["message"]
    return {"challenge_id": challenge_id, "signature": signer.sign(message)}, message


def complete(site, answer):
    return step(site, "email/complete" if "code" in answer else "wallet/complete", **answer)


def onboard(site, email="bot@example.com", **fields):
    reply = complete(site, start_by_email(site, email, **fields)[0])
    assert reply.status_code == 200, reply.text
    return reply.json()


def keys_api(site, token, method="POST", path="", **body):
    headers = {"Authorization": f"Bearer {token}"}
    return site.http.request(method, f"/api/v1/keys{path}", json=body or None, headers=headers)


def refusal(reply):
    return reply.status_code, reply.json().get("error")


def claims(site, token):
    return site.resource.introspect(token).json()


def unended(site):
    """The labels of the connections that have not been ended."""
    with site.node.session() as db:
        return list(db.scalars(select(Connection.label).where(Connection.ended_at.is_(None))))


def old_key():
    return f"sk-{secrets.token_hex(20)}"


def import_keys(site, rows, *options, header="key,agent_id,owner"):
    text = "\n".join([header, *(",".join(row) for row in rows)])
    return site.cli("key", "import", "-", *options, input=text)
