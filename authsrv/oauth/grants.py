"""The two grants, on Authlib's token endpoint.

Authlib's own code and refresh grants make tokens first and spend afterwards, and see a replay in
any unknown value. These validate first and leave spending to `connections.exchange`.
"""

from typing import Any

from authlib.oauth2.rfc6749 import BaseGrant, TokenEndpointMixin
from authlib.oauth2.rfc6749.responses import JsonResponse
from authlib.oauth2.rfc7636.challenge import CODE_VERIFIER_PATTERN, compare_s256_code_challenge

from authsrv.connections import exchange
from authsrv.connections.exchange import InvalidGrant, Replayed, Tokens
from authsrv.connections.models import TokenKind
from authsrv.core.database import in_turn
from authsrv.core.errors import Refusal
from authsrv.oauth.client_auth import authenticated_grant
from authsrv.resources.registry import InvalidTarget, could_mean
from authsrv.web.context import db, now


class _Grant(BaseGrant[Any, Any], TokenEndpointMixin[Any, Any]):
    PARAMETER: str
    KIND: TokenKind

    def validate_token_request(self) -> None:
        grant = authenticated_grant(self.request.form.get(self.PARAMETER, ""))
        self.presented = self.required(self.PARAMETER)
        if grant is None or grant.kind is not self.KIND:
            raise InvalidGrant
        self.grant = grant
        resource = self.request.form.get("resource")
        if resource and not could_mean(resource, self.grant.resource_url):
            raise InvalidTarget("This grant is for another resource.")

    def create_token_response(self) -> JsonResponse:
        with in_turn(db()):
            try:
                tokens = self.trade()
            except Replayed:
                db().commit()
                raise
            db().commit()
        expires_at = tokens.issued_at + exchange.ACCESS_LIFETIME
        lasts = min(expires_at, self.grant.ends_at or expires_at) - now()
        body = {
            "access_token": tokens.access,
            "token_type": "Bearer",
            "expires_in": round(lasts.total_seconds()),
            "refresh_token": tokens.refresh,
            "scope": self.grant.scopes,  # the connection's, whatever was asked
        }
        return JsonResponse(body, headers=self.TOKEN_RESPONSE_HEADER)

    def trade(self) -> Tokens:
        raise NotImplementedError

    def required(self, name: str) -> str:
        if not (value := self.request.form.get(name)):
            raise Refusal(f"{name} is missing.")
        return str(value)


class CodeGrant(_Grant):
    GRANT_TYPE = "authorization_code"
    PARAMETER = "code"
    KIND = TokenKind.CODE

    def trade(self) -> Tokens:
        authorization = exchange.authorization_behind(db(), self.grant)
        verifier = self.required("code_verifier")
        if not (
            CODE_VERIFIER_PATTERN.fullmatch(verifier)
            and compare_s256_code_challenge(verifier, authorization.code_challenge)
        ):
            raise InvalidGrant
        # OAuth 2.1 lets it be left out, since PKCE binds the code.
        if self.request.form.get("redirect_uri", "") not in ("", authorization.redirect_uri):
            raise InvalidGrant
        return exchange.redeem(db(), self.grant, authorization, now())


class RefreshGrant(_Grant):
    GRANT_TYPE = "refresh_token"
    PARAMETER = "refresh_token"
    KIND = TokenKind.REFRESH

    def trade(self) -> Tokens:
        return exchange.refresh(db(), self.presented, self.grant, now())
