"""Web Push: which browsers have subscribed, and sending to one (RFC 8030, 8291 and 8292)."""

import base64
import hmac
import json
import math
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from urllib.parse import urlsplit

import http_ece
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.engine import changed
from authsrv.core.errors import Conflict, RequestError
from authsrv.core.logs import redact
from authsrv.core.node import Node
from authsrv.core.outbound.fetch import FetchError, HttpReply, ask_stranger
from authsrv.core.outbound.resilience import retry_after
from authsrv.core.secrets import digest, new_id
from authsrv.core.text import one_line
from authsrv.domain.accounts.models import BrowserSession
from authsrv.domain.accounts.sessions import is_signed_in, lock_session
from authsrv.domain.accounts.step_up import has_passkey
from authsrv.domain.outbox.models import Subscription
from authsrv.domain.outbox.queue import NotDelivered, Undeliverable
from authsrv.guard.protocol.urls import origin, split_url
from authsrv.guard.protocol.write_fields import shorten

MAX_SUBSCRIPTIONS = 10  # for each user; one more replaces the one that was renewed longest ago
REACHABLE = Subscription.lapsed_at.is_(None)

_SERVICES = ("googleapis.com", "push.apple.com", "push.services.mozilla.com", "notify.windows.com")
_MAX_TEXT = 300  # characters in each field, so that the message fits in 4096 bytes
_LOCAL_HOST = re.compile(r"[^.]+|[\d.]+|.+\.(localhost|local|internal|test|invalid|example)")


def subscribe(
    db: Session,
    session: BrowserSession,
    browser: str,
    now: datetime,
    *,
    endpoint: str,
    p256dh: str,
    auth: str,
) -> None:
    """Store what `PushSubscription.toJSON()` gave, in place of the browser's earlier one."""
    _check_endpoint(endpoint)
    public_key, auth_secret = _read_keys(p256dh, auth)
    lock_session(db, session)
    mine = Subscription.user_id == session.user_id
    replaced = _of_browser(session.user_id, browser) | (mine & (Subscription.endpoint == endpoint))
    changed(db, delete(Subscription).where(replaced))
    newest = select(Subscription.id).where(mine).order_by(Subscription.renewed_at.desc())
    kept = Subscription.id.in_(newest.limit(MAX_SUBSCRIPTIONS - 1))
    crowded_out = changed(db, delete(Subscription).where(mine, ~kept))
    # Otherwise an intruder could drop the owner's devices, and start a recovery unheard.
    if crowded_out and not session.passkey_id and has_passkey(db, session.user_id):
        raise Conflict("Sign in with your passkey, to replace your oldest subscribed browser.")
    db.add(
        Subscription(
            id=new_id("sub"),
            user_id=session.user_id,
            browser=digest(browser),
            session_id=session.id,
            renewed_at=now,
            endpoint=endpoint,
            public_key=public_key,
            auth_secret=auth_secret,
        )
    )


def unsubscribe(db: Session, user_id: str, browser: str) -> None:
    changed(db, delete(Subscription).where(_of_browser(user_id, browser)))


def resume(db: Session, user_id: str, browser: str, session_secret: str, now: datetime) -> None:
    """Move the browser's subscription, if this user made one, to the session that just began."""
    session_id = select(BrowserSession.id).where(BrowserSession.digest == digest(session_secret))
    renewed = update(Subscription).values(session_id=session_id.scalar_subquery(), renewed_at=now)
    changed(db, renewed.where(_of_browser(user_id, browser)))


def signed_in_subscriptions(
    db: Session, now: datetime, which: ColumnElement[bool]
) -> Sequence[Subscription]:
    query = select(Subscription).join(BrowserSession, BrowserSession.id == Subscription.session_id)
    return db.scalars(query.where(which, REACHABLE, is_signed_in(now))).all()


def subscription_of(db: Session, session: BrowserSession) -> Subscription | None:
    return db.scalar(select(Subscription).filter_by(user_id=session.user_id, session_id=session.id))


def lane_of(subscription: Subscription) -> str:
    """Give each browser's maker a lane. Other hosts share one, since a user can name any number."""
    host = urlsplit(subscription.endpoint).hostname or ""
    return "push:" + next((name for name in _SERVICES if host.endswith(f".{name}")), "other")


def server_key(node: Node) -> str:
    """Return the public key to which browsers bind their subscriptions."""
    point = node.shared(_signing_key).public_key()
    raw = point.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def send_push(
    node: Node,
    subscription: Subscription,
    content: Mapping[str, str],
    lifetime: timedelta,
    topic: str | None = None,
) -> bool:
    """Send `content`, and return False if the subscription has lapsed.

    A later message with the same `topic` replaces it, also on the screen.
    """
    fields = {name: shorten(text, _MAX_TEXT) for name, text in content.items()} | {"tag": topic}
    body = http_ece.encrypt(
        json.dumps(fields, ensure_ascii=False).encode(),
        private_key=ec.generate_private_key(ec.SECP256R1()),
        dh=subscription.public_key,
        auth_secret=subscription.auth_secret,
    )
    hour = node.clock().replace(minute=0, second=0, microsecond=0)
    audience = origin(urlsplit(subscription.endpoint))
    token = _token(node.shared(_signing_key), _subject(node.settings.issuer), audience, hour)
    headers = {
        "Authorization": f"vapid t={token}, k={server_key(node)}",
        "Content-Encoding": "aes128gcm",
        "Content-Type": "application/octet-stream",
        "TTL": str(max(math.ceil(lifetime.total_seconds()), 1)),  # at 0, it may be dropped
        "Urgency": "high",
        **({"Topic": topic} if topic else {}),
    }
    try:
        reply = ask_stranger(subscription.endpoint, body, headers)
    except FetchError as error:
        raise NotDelivered(str(error)) from None
    if reply.status in (404, 410):  # RFC 8030 §7.3: the browser has dropped the subscription
        with node.session.begin() as db:
            this = update(Subscription).where(Subscription.id == subscription.id)
            changed(db, this.values(lapsed_at=node.clock()))
    elif reply.status in (408, 429) or reply.status >= 500:
        raise NotDelivered(_reason(subscription, reply), retry_after(reply, node.clock()))
    elif not 200 <= reply.status < 300:
        raise Undeliverable(_reason(subscription, reply))
    return reply.status < 300


def _reason(subscription: Subscription, reply: HttpReply) -> str:
    """Quote the service, whose body names the cause. It may echo the endpoint, which is secret."""
    text = reply.body.decode(errors="replace")
    for part in re.findall(r"[\w-]{16,}", subscription.endpoint):
        text = text.replace(part, "…")
    return f"{lane_of(subscription)} answered {reply.status} {one_line(redact(text))}".rstrip()


def _subject(issuer: str) -> str:
    """Return our contact address (RFC 8292 §2.1). Apple refuses one that names a local host."""
    is_local = _LOCAL_HOST.fullmatch(urlsplit(issuer).hostname or "")
    return "mailto:authsrv@example.com" if is_local else issuer


def _signing_key(node: Node) -> ec.EllipticCurvePrivateKey:
    """Derive the key from the secret key, so that all nodes share it and it needs no setting."""
    seed = hmac.digest(node.secret_key.encode(), b"vapid", "sha256")
    return ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1())  # below the order


@lru_cache(16)
def _token(key: ec.EllipticCurvePrivateKey, subject: str, audience: str, hour: datetime) -> str:
    """Return the same token for an hour, as Apple's service asks."""
    from joserfc import jwk, jwt  # slow to import, and most commands send no push message

    claims = {"aud": audience, "sub": subject, "exp": int((hour + timedelta(hours=12)).timestamp())}
    return jwt.encode({"alg": "ES256"}, claims, jwk.ECKey.import_key(key))


def _of_browser(user_id: str, browser: str) -> ColumnElement[bool]:
    return (Subscription.user_id == user_id) & (Subscription.browser == digest(browser))


def _check_endpoint(endpoint: str) -> None:
    try:
        if split_url(endpoint).scheme != "https":
            raise ValueError("must use https")
    except ValueError as error:
        raise RequestError(f"The subscription's endpoint {error}.") from None


def _read_keys(p256dh: str, auth: str) -> tuple[bytes, bytes]:
    try:
        public_key, auth_secret = (base64.urlsafe_b64decode(key + "==") for key in (p256dh, auth))
        ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public_key)
        if (len(public_key), len(auth_secret)) != (65, 16):  # RFC 8291 §3.1 and §3.2
            raise ValueError
    except ValueError:
        raise RequestError("The subscription's keys, p256dh and auth, are not valid.") from None
    return public_key, auth_secret
