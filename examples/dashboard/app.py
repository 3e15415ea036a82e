"""A product's own dashboard, with its own login, that manages its customers' access in authsrv.

docs/guides/your-own-login.md says how to run it.
"""

import hmac
import secrets
import time
from urllib.parse import quote

import requests
from flask import Flask, abort, flash, redirect, render_template, request, session
from flask_wtf import CSRFProtect
from standardwebhooks import Webhook, WebhookVerificationError

CUSTOMERS = {"ada": "ada@example.com", "bob": "bob@example.com"}  # stands for your database


def create_app():
    app = Flask(__name__)
    app.config.update(SECRET_KEY=secrets.token_hex(), SESSION_COOKIE_NAME="dashboard")
    # These are ISSUER, LOGIN_TOKEN, ADMIN_TOKEN, WEBHOOK_SECRET and PASSWORD.
    app.config.from_prefixed_env("DASHBOARD", loads=str)
    csrf = CSRFProtect(app)
    events = {}  # by id, because a webhook can arrive twice

    def authsrv(method, path, token="ADMIN_TOKEN", headers=None, **options):  # noqa: S107
        reply = requests.request(
            method,
            f"{app.config['ISSUER']}/api/v1/admin{path}",
            headers={"Authorization": f"Bearer {app.config[token]}", **(headers or {})},
            timeout=20,
            **options,
        )
        if not reply.ok:
            abort(reply.status_code, reply.json()["error_description"])
        return reply.json() if reply.content else None

    def me():
        """Return the identity that authsrv knows the signed-in customer by."""
        return f"external:{session.get('customer') or abort(redirect('/login'))}"

    @app.route("/login", methods=["GET", "POST"])
    def login():
        """Sign in. This is also AUTHSRV_LOGIN_URL, which gets a `login_challenge`."""
        if request.method == "POST":
            name, password = request.form["name"], request.form["password"].encode()
            is_right = hmac.compare_digest(password, app.config["PASSWORD"].encode())
            if not (is_right and name in CUSTOMERS):
                flash("That name or password is wrong.")
                return render_template("login.html"), 401
            session.update(customer=name, authenticated_at=int(time.time()))  # noqa: TID251
        elif "customer" not in session or request.args.get("prompt") == "login":
            return render_template("login.html")

        if not (challenge := request.args.get("login_challenge")):
            return redirect("/", 303)
        who = {
            "subject": session["customer"],
            "email": CUSTOMERS[session["customer"]],
            "authenticated_at": session["authenticated_at"],
        }
        path = f"/logins/{quote(challenge, safe='')}/accept"
        return redirect(authsrv("POST", path, "LOGIN_TOKEN", json=who)["redirect_to"], 303)

    @app.get("/")
    def home(key=None):
        connections = authsrv("GET", "/connections", params={"user": me()})["connections"]
        ids = {connection["id"] for connection in connections}
        mine = [event for _, event in sorted(events.items()) if event["connection_id"] in ids]
        form_id = secrets.token_hex()
        return render_template(
            "home.html", connections=connections, events=mine, key=key, form_id=form_id
        )

    @app.post("/connections/<connection_id>/revoke")
    def revoke(connection_id):
        # With `user`, authsrv refuses an id that is another customer's.
        authsrv("DELETE", f"/connections/{quote(connection_id, safe='')}", params={"user": me()})
        return redirect("/", 303)

    @app.post("/keys")
    def make_key():
        wanted = {
            "owner": me(),
            "agent_id": f"agent-of-{session['customer']}",  # each customer has one agent here
            "agent_name": "Main agent",
            "label": request.form["label"],
            "prefix": "acme_",
            "expires_in": 90 * 24 * 3600,
        }
        # A reload or a double click sends the same form_id, and so gets the same key.
        once = {"Idempotency-Key": f"{me()} {quote(request.form['form_id'])}"}
        page = home(authsrv("POST", "/keys", headers=once, json=wanted)["agent_api_key"])
        return page, {"Cache-Control": "no-store"}

    @app.post("/webhook")
    @csrf.exempt
    def webhook():
        verifier = Webhook(app.config["WEBHOOK_SECRET"])
        try:
            event = verifier.verify(request.get_data(), dict(request.headers))["data"]
        except WebhookVerificationError:
            abort(400)
        events[event["id"]] = event
        return "", 204

    return app
