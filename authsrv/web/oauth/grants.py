"""The two grants, on Authlib's token endpoint.

Authlib's own code and refresh grants make tokens first and spend afterwards, and see a replay in
any unknown value. These validate first and leave spending to `connections.exchange`.
"""

from typing import Any

from authlib.oauth2.rfc6749 import BaseGrant, TokenEndpointMixin
from authlib.oauth2.rfc6749.responses import JsonResponse
from authlib.oauth2.rfc7636.challenge import CODE_VERIFIER_PATTERN, compare_s256_code_challenge
from flask import request

from authsrv.core.database import sqlite_write_queue
from authsrv.core.errors import Refusal
from authsrv.domain.connections import exchange
from authsrv.domain.connections.exchange import InvalidGrant, Replayed, Tokens
from authsrv.domain.connections.models import TokenKind
from authsrv.domain.resources.resources import InvalidTarget, matches_resource
from authsrv.web.context import db, now
from authsrv.web.oauth.client_auth import authenticated_token


class _Grant(BaseGrant[Any, Any], TokenEndpointMixin[Any, Any]):
    PARAMETER: str
    KIND: TokenKind

    def validate_token_request(self) -> None:
        self.context = context = authenticated_token(self.PARAMETER)
        if context.kind is not self.KIND:
            raise InvalidGrant(f"The {self.PARAMETER} is a token of the kind {context.kind}.")
        for resource in set(request.form.getlist("resource")) - {""}:
            if not matches_resource(resource, context.resource_url):
                raise InvalidTarget("This grant is for another resource.")

    def create_token_response(self) -> JsonResponse:
        with sqlite_write_queue(db()):
            try:
                tokens = self.trade()
            except Replayed:
                db().commit()
                raise
            db().commit()
        expires_at = tokens.issued_at + exchange.ACCESS_LIFETIME
        lasts = min(expires_at, self.context.ends_at or expires_at) - now()
        body = {
            "access_token": tokens.access,
            "token_type": "Bearer",
            "expires_in": round(lasts.total_seconds()),
            "refresh_token": tokens.refresh,
            "scope": self.context.scopes,  # the connection's, whatever was asked
        }
        return JsonResponse(body, headers=self.TOKEN_RESPONSE_HEADER)

    def trade(self) -> Tokens:
        raise NotImplementedError


class CodeGrant(_Grant):
    GRANT_TYPE = "authorization_code"
    PARAMETER = "code"
    KIND = TokenKind.CODE

    def trade(self) -> Tokens:
        authorization = exchange.authorization_behind(db(), self.context)
        if not (verifier := request.form.get("code_verifier")):
            raise Refusal("code_verifier is missing.")
        if not (
            CODE_VERIFIER_PATTERN.fullmatch(verifier)
            and compare_s256_code_challenge(verifier, authorization.code_challenge)
        ):
            raise InvalidGrant("The code_verifier does not match the code_challenge.")
        # OAuth 2.1 lets it be left out, since PKCE binds the code.
        if request.form.get("redirect_uri", "") not in ("", authorization.redirect_uri):
            raise InvalidGrant("The redirect_uri is not the one that was sent to /authorize.")
        return exchange.redeem(db(), self.context, authorization, now())


class RefreshGrant(_Grant):
    GRANT_TYPE = "refresh_token"
    PARAMETER = "refresh_token"
    KIND = TokenKind.REFRESH

    def trade(self) -> Tokens:
        return exchange.refresh(db(), request.form[self.PARAMETER], self.context, now())
