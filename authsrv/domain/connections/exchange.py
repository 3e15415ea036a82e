"""The rules of /token and /revoke. A token is exchanged once, however many requests race.

Apps often refresh from several processes at once, and replies get lost. So the new tokens are
derived from the old refresh token and a salt in its row. A repeated request then gets the same
tokens although none is stored, and a connection never has two chains of refresh tokens.
"""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa
from authlib.oauth2.rfc7636.challenge import CODE_VERIFIER_PATTERN, compare_s256_code_challenge
from sqlalchemy.orm import Session

from authsrv.core.cluster import downtime
from authsrv.core.db.group_commit import GroupCommit
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.core.rate_limits import RateLimit
from authsrv.core.secrets import derived_secret, digest, new_secret
from authsrv.domain.connections.models import Authorization, Connection, EndReason, Token, TokenKind
from authsrv.domain.connections.revoke import end_connections
from authsrv.domain.connections.validation import TokenContext, find_token, is_valid, why_invalid
from authsrv.domain.resources.resources import InvalidTarget, matches_resource

ACCESS_LIFETIME = timedelta(hours=1)
REFRESH_LIFETIME = timedelta(days=90)
REFRESH_GRACE = timedelta(minutes=2)
MAX_OUTAGE = timedelta(hours=1)  # up to this much downtime does not count against the grace
CODE_GRACE = timedelta(seconds=2)  # a second redemption this soon is a race, not a theft
COUNT_EVERY = 10  # only every tenth refresh is counted, which saves nine database writes
ROTATIONS = RateLimit("refreshes", 120 // COUNT_EVERY, timedelta(minutes=1))

_LIFETIMES = {TokenKind.ACCESS: ACCESS_LIFETIME, TokenKind.REFRESH: REFRESH_LIFETIME}
# These are built once and run on the connection, as the ORM would take longer than the database.
_TOKENS = Token.metadata.tables["tokens"]
_STORE = sa.insert(_TOKENS)
_SPEND = sa.update(_TOKENS).where(
    _TOKENS.c.digest == sa.bindparam("token"),
    _TOKENS.c.spent_at.is_not_distinct_from(sa.bindparam("as_read")),
)


class InvalidGrant(RequestError):
    code = "invalid_grant"
    message = "The grant is unknown, expired, used or revoked. Sign in again."


class Replayed(InvalidGrant):
    """A spent token was reused, so its connection was revoked. The caller must still commit."""


@dataclass(frozen=True)
class Tokens:
    access: str
    refresh: str
    issued_at: datetime


def check_grant(context: TokenContext, kind: TokenKind, resources: Iterable[str]) -> None:
    """Refuse another kind of token, or a `resource` that the grant is not for (RFC 8707 §2.2)."""
    if context.kind is not kind:
        raise InvalidGrant(cause=f"A token of the kind {context.kind} was sent as a {kind} token.")
    for resource in set(resources) - {""}:
        if not any(matches_resource(resource, url) for url in context.resource_urls):
            raise InvalidTarget("This grant is for another resource.")


def commit_exchange(node: Node, db: Session, exchange: Callable[[Session], Tokens]) -> Tokens:
    """Run an exchange and commit it. A replay's revocation is committed, and then raised."""

    def attempt(session: Session) -> Tokens | Replayed:
        try:
            return exchange(session)
        except Replayed as replayed:
            return replayed

    outcome = node.shared(GroupCommit).run(db, attempt)
    if isinstance(outcome, Replayed):
        raise outcome
    return outcome


def revoke_token(db: Session, token: TokenContext, now: datetime) -> None:
    """End the connection of a token that its holder has handed in."""
    # A code ends nothing, or whoever intercepted one could revoke without the PKCE verifier.
    if token.kind is not TokenKind.CODE:
        end_connections(db, EndReason.REVOKED_BY_APP, now, Connection.id == token.connection_id)


def redeem_code(
    db: Session, code: TokenContext, verifier: str | None, redirect_uri: str | None, now: datetime
) -> Tokens:
    """Exchange an authorization code (OAuth 2.1 §4.1.3)."""
    authorization = db.scalar(sa.select(Authorization).filter_by(connection_id=code.connection_id))
    if authorization is None:
        raise InvalidGrant(cause="The code's authorization request has expired.")
    if not verifier:
        raise RequestError("code_verifier is missing.")
    if not (
        CODE_VERIFIER_PATTERN.fullmatch(verifier)
        and compare_s256_code_challenge(verifier, authorization.code_challenge)
    ):
        raise InvalidGrant(cause="The code_verifier does not match the code_challenge.")
    # OAuth 2.1 lets the client leave redirect_uri out, since PKCE binds the code.
    if redirect_uri and redirect_uri != authorization.redirect_uri:
        raise InvalidGrant(cause="The redirect_uri is not the one that was sent to /authorize.")
    if code.spent_at and now - code.spent_at > CODE_GRACE:
        raise _replayed(db, code, EndReason.CODE_REPLAYED, now)
    _check(code, now)
    tokens = Tokens(new_secret("at"), new_secret("rt"), now)
    if code.spent_at or not _trade(db, code, now, tokens.access, tokens.refresh):
        raise InvalidGrant(cause="Another request has just redeemed the code.")
    if authorization.replaces_id:  # revoked only now, so that a failed flow leaves it working
        end_connections(db, EndReason.REPLACED, now, Connection.id == authorization.replaces_id)
    return tokens


def refresh(db: Session, token: str, context: TokenContext, now: datetime) -> Tokens:
    """Rotate a refresh token, or detect its replay (OAuth 2.1 §4.3.1). The scope never changes."""
    _check(context, now)
    if context.spent_at is None:
        if tokens := _rotate(db, token, context, now):
            return tokens
    elif now - context.spent_at > REFRESH_GRACE:
        _retry_late(db, token, context, now)
    return _newest(db, token, now)  # a repeat, or the loser of a race, gets what the first got


def _rotate(db: Session, token: str, context: TokenContext, now: datetime) -> Tokens | None:
    """Spend the token and return its successors, unless another request has just spent it."""
    salt = secrets.token_bytes(32)
    tokens = _traded_for(token, salt, now)
    # The spent token is kept as long as its successor, since our reply may be lost.
    spent = context._replace(salt=salt, token_expires_at=now + REFRESH_LIFETIME)
    if not _trade(db, spent, now, tokens.access, tokens.refresh):
        return None
    if context.generation % COUNT_EVERY == 0:
        ROTATIONS.spend(db, context.connection_id, now)
    return tokens


def _retry_late(db: Session, token: str, context: TokenContext, now: datetime) -> None:
    """Handle a spent token that returns after the grace period: allow a retry, revoke a theft."""
    assert context.salt
    assert context.spent_at
    successor = find_token(db, _traded_for(token, context.salt, now).refresh)
    if successor and not successor.spent_at and successor.used_generation <= context.generation:
        _reopen(db, token, context, now)  # the new tokens are unused, so our reply was lost
        return
    if (again := find_token(db, token)) and again.spent_at != context.spent_at:
        return  # a retry that raced this one has restarted the grace period
    outage = min(downtime(db, context.spent_at, now), MAX_OUTAGE)
    if now - context.spent_at > REFRESH_GRACE + outage:
        raise _replayed(db, context, EndReason.REFRESH_REPLAYED, now)


def _reopen(db: Session, token: str, spent: TokenContext, now: datetime) -> None:
    """Restart a spent token's grace period, with a new access token and the same successor."""
    assert spent.salt
    _trade(db, spent, now, _traded_for(token, spent.salt, now).access)


def _newest(db: Session, token: str, now: datetime) -> Tokens:
    """Follow the chain from a spent token to the tokens of its last rotation."""
    last = None
    while (link := find_token(db, token)) and link.salt and link.spent_at:
        tokens = _traded_for(token, link.salt, link.spent_at)
        last, token = (token, link), tokens.refresh
    if link is None or last is None:
        raise InvalidGrant(cause="The tokens that the refresh token was traded for are gone.")
    if now - tokens.issued_at > ACCESS_LIFETIME - REFRESH_GRACE:  # it ran out during an outage
        _reopen(db, *last, now)
        return _newest(db, last[0], now)
    return tokens


def _traded_for(token: str, salt: bytes, spent_at: datetime) -> Tokens:
    access = derived_secret("at", salt, f"{token} {int(spent_at.timestamp())}")
    return Tokens(access, derived_secret("rt", salt, token), spent_at)


def _check(context: TokenContext, now: datetime) -> None:
    if not is_valid(context, {TokenKind.CODE, TokenKind.REFRESH}, context.resource_id, now):
        raise InvalidGrant(cause=why_invalid(context, now))


def _trade(
    db: Session, old: TokenContext, now: datetime, access: str, refresh: str | None = None
) -> bool:
    """Spend `old` and store the new tokens.

    If another request has spent `old` since we read it, do neither and return False.
    """
    spent = {"spent_at": now, "salt": old.salt, "expires_at": old.token_expires_at}
    connection, which = db.connection(), {"token": old.digest, "as_read": old.spent_at}
    if not connection.execute(_SPEND, which | spent).rowcount:
        return False
    alike = {"connection_id": old.connection_id, "generation": old.generation + 1, "issued_at": now}
    rows = [
        {"digest": digest(secret), "kind": kind, "expires_at": now + _LIFETIMES[kind], **alike}
        for kind, secret in ((TokenKind.ACCESS, access), (TokenKind.REFRESH, refresh))
        if secret
    ]
    connection.execute(_STORE, rows)
    return True


def _replayed(db: Session, context: TokenContext, reason: EndReason, now: datetime) -> Replayed:
    end_connections(db, reason, now, Connection.id == context.connection_id)
    return Replayed(cause=f"A spent {context.kind} token was reused, so the connection was ended.")
