"""Signing in at an OpenID provider, Google or the operator's own, through Authlib's client."""

import logging
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.flask_client import FlaskOAuth2App, OAuth
from authlib.integrations.requests_client import OAuth2Session
from flask import Flask, request
from joserfc.errors import JoseError
from requests import PreparedRequest, RequestException
from requests.adapters import HTTPAdapter

from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.outbound.resilience import Bulkhead
from authsrv.core.secrets import derived_secret
from authsrv.core.settings import Settings
from authsrv.domain.accounts.external import external_proof
from authsrv.domain.accounts.models import Challenge, Method
from authsrv.domain.accounts.users import (
    Proof,
    parse_email,
    parse_identity,
    parse_notice_address,
)
from authsrv.web.context import db, node, now
from authsrv.web.signin.intent import Intent

log = logging.getLogger(__name__)

# Authlib reports JSON of the wrong shape with whichever built-in error it runs into.
_INVALID_RESPONSE = (
    *(AuthlibBaseError, JoseError),
    *(AttributeError, KeyError, RuntimeError, TypeError, ValueError),
)
_SCOPE = "openid email"
_TRY_AGAIN = "Try again, or use another method."
# A provider must give `auth_time` if it is sent any `max_age` (OpenID Connect Core §3.1.2.1).
_ANY_SIGN_IN = {"max_age": str(10 * 365 * 86400)}
_SIGN_IN_AGAIN = {"max_age": "0", "prompt": "login"}


@dataclass
class Provider:
    """A `Site`, as visits.py needs one."""

    method: Method
    name: str
    client: Any
    parameters: Callable[[Intent], dict[str, str]]  # to add to the authorization request
    read_proof: Callable[[Mapping[str, Any]], Proof]
    issuers: list[str] | None = None  # by default, only the one in its discovery document
    calls: Bulkhead = field(default_factory=Bulkhead)
    returns: tuple[str, str] = ("state", "code")

    def url_for(self, intent: Intent, visit_id: str) -> str:
        secrets = {name: _secret(name, visit_id) for name in ("nonce", "code_verifier")}
        with self._commit_and_call() as client:
            sent = client.create_authorization_url(
                self._callback_url, state=visit_id, **secrets, **self.parameters(intent)
            )
        return str(sent["url"])

    def prove(self, visit: Challenge, answer: str) -> Proof:
        error = request.args.get("error")
        if error == "access_denied":
            raise RequestError(f"{self.name} sign-in was cancelled. {_TRY_AGAIN}")
        expected = {
            "iss": {"essential": True, **({"values": self.issuers} if self.issuers else {})},
            "sub": {"essential": True},  # neither null nor empty
        }
        with self._commit_and_call() as client:
            if error:
                raise AuthlibBaseError(error)
            token = client.fetch_access_token(
                self._callback_url, code=answer, code_verifier=_secret("code_verifier", visit.id)
            )
            claims = dict(client.parse_id_token(token, _secret("nonce", visit.id), expected))
            if "email" not in claims and self.method is Method.EXTERNAL:
                # Many providers give the address only here. Signing in does not depend on it.
                with suppress(RequestException, *_INVALID_RESPONSE):
                    about = client.userinfo(token={**token, "userinfo": claims})
                    claims |= {name: about.get(name) for name in ("email", "email_verified")}
        return self.read_proof(claims)

    @property
    def _callback_url(self) -> str:
        return node().settings.callback_url(self.method)

    @contextmanager
    def _commit_and_call(self) -> Iterator[Any]:
        db().commit()  # hold no transaction while the provider takes its time
        try:
            with self.calls:
                yield self.client
        except RequestException as error:
            log.error("%s did not answer: %s", self.name, type(error).__name__)
            raise Unavailable(f"We could not reach {self.name}. {_TRY_AGAIN}") from None
        except _INVALID_RESPONSE as error:
            kind, code = type(error).__name__, getattr(error, "error", "")
            log.warning("%s's answer was refused: %s %.40r", self.name, kind, code)
            raise RequestError(f"{self.name} did not confirm who you are. {_TRY_AGAIN}") from None


def google(app: Flask, settings: Settings) -> Provider:
    issuer = settings.google_issuer
    return Provider(
        Method.GOOGLE,
        "Google",
        _client(app, issuer, settings.google_client_id, settings.google_client_secret),
        lambda _: {"prompt": "select_account"},
        _google_proof,
        issuers=[issuer, issuer.partition("://")[2]],  # Google writes it both ways
    )


def operators_provider(app: Flask, settings: Settings) -> Provider:
    issuer = str(settings.oidc_issuer)
    # Entra gives `oid` only with the `profile` scope, as most providers do their other claims.
    scope = _SCOPE if settings.oidc_subject_claim == "sub" else f"{_SCOPE} profile"
    return Provider(
        Method.EXTERNAL,
        settings.service_name,
        _client(app, issuer, settings.oidc_client_id, settings.oidc_client_secret, scope),
        lambda intent: _SIGN_IN_AGAIN if intent.confirming else _ANY_SIGN_IN,
        _external_proof,
    )


class SystemAuthorities(HTTPAdapter):
    """Trust what our other clients do, such as SSL_CERT_FILE, beside the bundle of `requests`."""

    def build_connection_pool_key_attributes(
        self, request: PreparedRequest, verify: bool | str, cert: Any = None
    ) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        if verify is True:  # otherwise REQUESTS_CA_BUNDLE names the only authorities
            pool["ssl_context"] = ssl.create_default_context()
        return host, pool


class _Session(OAuth2Session):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.mount("https://", SystemAuthorities())


class _Client(FlaskOAuth2App):
    client_cls = _Session


def _client(
    app: Flask, issuer: str, client_id: str | None, secret: str | None, scope: str = _SCOPE
) -> Any:
    return OAuth(app).register(
        "provider",
        client_cls=_Client,
        client_id=client_id,
        client_secret=secret,
        server_metadata_url=f"{issuer}/.well-known/openid-configuration",
        client_kwargs={"scope": scope, "code_challenge_method": "S256", "default_timeout": 5},
    )


def _secret(name: str, visit_id: str) -> str:
    """Return a visit's nonce or PKCE verifier. They are derived so that neither is stored."""
    return derived_secret(name, node().secret_key.encode(), visit_id)


def _google_proof(claims: Mapping[str, Any]) -> Proof:
    identity = parse_identity(f"google:{claims['sub']}")
    claimed = str(claims.get("email"))
    try:
        address = parse_email(claimed)
    except RequestError:
        return Proof(identity)
    # For any other address, Google only knows that its user could read it once.
    is_authority = address.endswith("@gmail.com") or bool(claims.get("hd"))
    is_exact = claimed.isascii() and address == claimed.lower()  # parse_email normalises its input
    vouched = is_authority and is_exact and claims.get("email_verified") in (True, "true")
    return Proof(identity, address, f"email:{address}" if vouched else None)


def _external_proof(claims: Mapping[str, Any]) -> Proof:
    if claims.get("email_verified") in (False, "false"):
        claims = {**claims, "email": None}
    settings = node().settings
    if (subject := claims.get(settings.oidc_subject_claim)) is None:
        raise RequestError(
            f"{settings.service_name} did not send the claim “{settings.oidc_subject_claim}”, which"
            " says who you are. Contact support."
        )
    address = parse_notice_address(str(claims.get("email") or ""))
    authenticated_at = None
    with suppress(KeyError, OSError, OverflowError, TypeError, ValueError):
        authenticated_at = datetime.fromtimestamp(claims["auth_time"], UTC)
    return external_proof(str(subject), address, authenticated_at, now())
