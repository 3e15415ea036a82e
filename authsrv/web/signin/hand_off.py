"""The browser's side of a hand-off to the operator's login. See accounts/external.py."""

from authlib.common.urls import add_params_to_uri
from flask import request
from flask.typing import ResponseReturnValue

from authsrv.domain.accounts.challenges import Method
from authsrv.domain.accounts.external import redeem_login
from authsrv.web.context import node, now
from authsrv.web.signin.intent import Intent
from authsrv.web.signin.visits import begin_visit, end_visit


class HandOff:
    method = Method.EXTERNAL

    def begin(self, intent: Intent) -> ResponseReturnValue:
        url = str(node().settings.login_url)
        prompt = [("prompt", "login")] if intent.confirming else []
        return begin_visit(
            intent,
            self.method,
            lambda challenge: add_params_to_uri(url, [("login_challenge", challenge), *prompt]),
        )

    def callback(self) -> ResponseReturnValue:
        challenge = request.args.get("login_challenge", "")
        secret = request.args.get("login_verifier", "")
        return end_visit(
            challenge, self.method, secret, lambda visit: redeem_login(visit, secret, now())
        )
