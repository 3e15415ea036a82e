"""Logs and metrics."""

import json
import logging
from contextvars import Context
from datetime import timedelta

import pytest
from sqlalchemy import update

from authsrv.core.logs import JsonLines, PlainLines
from authsrv.domain.agents.models import Ownership, OwnershipStatus
from tests.support.backend import ExampleBackend
from tests.support.marks import sqlite_only
from tests.support.operations import METRICS_TOKEN, log_lines, metric
from tests.support.site import eventually, in_parallel

AGE = "authsrv_oldest_unconfirmed_ownership_seconds"


def test_two_workers_count_together_and_log_json_without_secrets(make_live_site):
    site = make_live_site(workers=2, metrics_token=METRICS_TOKEN)
    app, ada = site.register(), site.sign_in("ada@example.com")
    code = app.get_code(ada)
    tokens = app.redeem(code).json()
    access = tokens["access_token"]
    misplaced = [site.http.get(f"/{access}"), site.http.post(f"/token?code={code}")]
    ada.get(f"/connections/{access}")

    def introspect_on_a_new_connection():
        return site.new_http().post("/introspect", data={"token": access}, auth=site.resource.auth)

    for _ in range(5):
        assert all(r.json()["active"] for r in in_parallel(*[introspect_on_a_new_connection] * 8))
    refused = site.http.post("/introspect", data={"token": access})
    for _ in range(6):
        site.http = site.new_http()
        assert (
            metric(site, "authsrv_request_seconds_count", route="/introspect", status="200") == 40
        )

    by_id = {line.get("request_id"): line for line in log_lines(site)}
    logged = [by_id[reply.headers["X-Request-Id"]] for reply in (*misplaced, refused)]
    assert [(line["route"], line["status"]) for line in logged] == [
        ("unrouted", 404),
        ("/token", 400),
        ("/introspect", 401),
    ]
    secrets = [code, access, tokens["refresh_token"], app.verifier, site.resource.client_secret]
    for secret in (*secrets, METRICS_TOKEN, ada.email, *ada.http.cookies.values()):
        assert secret not in site.log.read_text()

    site.process.terminate()
    assert eventually(lambda: site.process.poll() == 0)


@sqlite_only
def test_metrics_are_off_by_default_and_need_their_token(make_site):
    assert make_site().http.get("/metrics").status_code == 404
    site = make_site(metrics_token=METRICS_TOKEN)
    for sent in ("", "Bearer", "Bearer wrong", "Basic Og==", "Basic é".encode()):
        assert site.http.get("/metrics", headers={"Authorization": sent}).status_code == 401
    assert metric(site, "authsrv_request_seconds_count", route="/metrics", status="401") == 5


def test_metrics_give_the_age_of_the_oldest_ownership_in_use(make_site):
    with ExampleBackend() as api:
        site = make_site(agents_url=api.url, agents_token=api.token, metrics_token=METRICS_TOKEN)
        ada = site.sign_in("ada@example.com")
        assert metric(site, AGE) == 0
        connected = site.register().connect(ada)
        site.clock.advance(minutes=50)
        assert metric(site, AGE) == pytest.approx(3000, abs=60)
        site.cli("sweep")
        assert metric(site, AGE) < 60

    with site.node.session.begin() as db:
        long_ago = site.clock() - timedelta(days=1)
        db.execute(update(Ownership).values(status=OwnershipStatus.DISOWNED, answered_at=long_ago))
    assert metric(site, "authsrv_paused_ownerships") == 1
    ada.post(f"/connections/{connected.id}/revoke", decision="allow")
    assert metric(site, AGE) == metric(site, "authsrv_paused_ownerships") == 0


@sqlite_only
def test_a_crash_is_logged_by_place_and_type_and_never_by_text(site, caplog):
    secret = "at-" + "secret"

    def crash(**_):
        try:
            {}[secret]
        except KeyError as error:
            raise ValueError(secret) from error

    site.flask.view_functions["metadata.protected_resource"] = crash
    caplog.handler.setFormatter(JsonLines())
    reply = site.http.get(f"/.well-known/oauth-protected-resource/{secret}")
    assert (reply.status_code, reply.json()["error"]) == (500, "server_error")

    line = json.loads(caplog.text.splitlines()[0])
    assert line["request_id"] == reply.headers["X-Request-Id"]
    assert {"KeyError", "ValueError"} < set(line["traceback"])
    plain = PlainLines().format(caplog.records[0])
    assert "in crash\n  ValueError" in plain
    assert secret not in caplog.text + plain + reply.text


def test_a_message_cannot_forge_a_line_or_drive_a_terminal():
    record = logging.makeLogRecord({"msg": "a\x1b[2Jb\nforged", "levelname": "INFO"})
    assert Context().run(PlainLines().format, record).endswith("info    a?[2Jb")
