"""Sign in with Google: OpenID Connect through Authlib's client."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.flask_client import OAuth
from flask import Blueprint, Flask, current_app, flash, redirect, request, session, url_for
from flask.typing import ResponseReturnValue
from joserfc.errors import JoseError
from requests import RequestException

from authsrv.core.bulkhead import Bulkhead
from authsrv.core.errors import Refusal, Unavailable
from authsrv.core.settings import Settings
from authsrv.domain.accounts.challenges import LIFETIME
from authsrv.domain.accounts.identities import parse_email, parse_identity
from authsrv.domain.accounts.users import Proof
from authsrv.web import access_log
from authsrv.web.context import db, node, now
from authsrv.web.session import HOME, public
from authsrv.web.signin.intent import Intent, finish, read_intent

log = logging.getLogger(__name__)
blueprint = Blueprint("google", __name__, url_prefix="/login/google")

_calls = Bulkhead()
# Authlib reports JSON of the wrong shape with whichever built-in error it runs into.
_INVALID_RESPONSE = (
    *(AuthlibBaseError, JoseError),
    *(AttributeError, KeyError, RuntimeError, TypeError, ValueError),
)


def install(app: Flask, settings: Settings) -> None:
    app.register_blueprint(blueprint)
    app.extensions["google"] = OAuth(app).register(
        "google",
        client_id=settings.google_client_id,
        client_secret=settings.google_client_secret,
        server_metadata_url=f"{settings.google_issuer}/.well-known/openid-configuration",
        client_kwargs={
            "scope": "openid email",
            "code_challenge_method": "S256",
            "default_timeout": 5,
        },
    )


@blueprint.post("")
@public
def begin() -> ResponseReturnValue:
    intent, callback = read_intent(), node().url(url_for(".callback"))
    binding = intent.begin().binding
    try:
        with _commit_and_call_google() as google:
            sent = google.create_authorization_url(callback, prompt="select_account")
    except Refusal as refusal:
        return _back_to_sign_in(intent, refusal)
    url = sent.pop("url")
    google.save_authorize_data(
        redirect_uri=callback,
        intent=astuple(intent),
        binding=binding.digest,
        expires_at=now() + LIFETIME,  # Authlib's hour would outlast a fresh sign-in
        **sent,
    )
    return redirect(url, 303)


@blueprint.get("/callback")
@public
def callback() -> ResponseReturnValue:
    google = current_app.extensions["google"]
    begun = google.framework.get_state_data(session, request.args.get("state"))
    intent = Intent(*begun["intent"]) if begun else Intent(linking=False, next=HOME)
    try:
        if not begun or begun["expires_at"] <= now() or begun["binding"] != intent.binding.digest:
            raise Refusal("That Google sign-in has expired, or was begun elsewhere. Try again.")
        if request.args.get("error") == "access_denied":
            raise Refusal("Google sign-in was cancelled. Try again, or use another method.")
        return redirect(finish(intent, _proof(_verified_claims())), 303)
    except Refusal as refusal:
        return _back_to_sign_in(intent, refusal)


def _verified_claims() -> Mapping[str, Any]:
    issuer = node().settings.google_issuer
    expected = {
        # Google's ID tokens name their issuer both with and without the scheme.
        "iss": {"essential": True, "values": [issuer, issuer.partition("://")[2]]},
        "sub": {"essential": True},  # neither null nor empty
    }
    with _commit_and_call_google() as google:
        return dict(google.authorize_access_token(claims_options=expected)["userinfo"])


def _proof(claims: Mapping[str, Any]) -> Proof:
    identity = parse_identity(f"google:{claims['sub']}")
    claimed = str(claims.get("email"))
    try:
        address = parse_email(claimed)
    except Refusal:
        return Proof(identity)
    # For any other address, Google only knows that its user could read it once.
    is_authority = address.endswith("@gmail.com") or bool(claims.get("hd"))
    is_exact = claimed.isascii() and address == claimed.lower()  # parse_email normalises its input
    vouched = is_authority and is_exact and claims.get("email_verified") in (True, "true")
    return Proof(identity, address, f"email:{address}" if vouched else None)


@contextmanager
def _commit_and_call_google() -> Iterator[Any]:
    db().commit()  # hold no transaction while Google takes its time
    try:
        with _calls:
            yield current_app.extensions["google"]
    except RequestException as error:
        log.error("Google did not answer: %s", type(error).__name__)
        raise Unavailable("We could not reach Google. Try again, or use another method.") from None
    except _INVALID_RESPONSE as error:
        log.warning(
            "Google's answer was refused: %s %.40r",
            type(error).__name__,
            getattr(error, "error", ""),
        )
        raise Refusal(
            "Google did not confirm who you are. Try again, or use another method."
        ) from None


def _back_to_sign_in(intent: Intent, refusal: Refusal) -> ResponseReturnValue:
    db().rollback()
    access_log.refused(refusal)
    flash(refusal.message, "error")
    return redirect(url_for("signin.page", fresh="1", **intent.query), 303)
