"""The person at the browser. Every page needs a session and CSRF token unless it says otherwise."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TypeVar, cast

from flask import Flask, Response, current_app, g, redirect, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_login import LoginManager, UserMixin, current_user, login_user
from flask_wtf.csrf import CSRFError, CSRFProtect, validate_csrf

from authsrv.core.clock import is_recent
from authsrv.core.errors import Forbidden
from authsrv.core.secrets import derived_secret, new_secret
from authsrv.domain.accounts import sessions
from authsrv.domain.accounts.challenges import Binding, Purpose
from authsrv.domain.accounts.models import BrowserSession
from authsrv.web.context import db, for_machine, node, now, per_request

HOME = "/connections"

MarkedView = TypeVar("MarkedView", bound=Callable[..., object])
_csrf = CSRFProtect()
_SIGNED_OUT_CSRF = "signed_out_csrf_token"
LAST_AUTHORIZATION = "authorization"  # in the cookie: the last app's request that consent showed


@dataclass
class _LoginUser(UserMixin):  # type: ignore[misc]
    id: str  # what Flask-Login keeps in the cookie: the session's secret, not the user's id
    session: BrowserSession | None = None


def install(app: Flask, https: bool, signed_out: Callable[[], ResponseReturnValue]) -> None:
    """`signed_out` replies to a visitor who asks for a page that needs a session."""
    # The __Host- prefix keeps a sibling subdomain from planting a cookie of its own.
    prefix = "__Host-" if https else ""
    app.config.update(
        SESSION_COOKIE_NAME=f"{prefix}authsrv-session",
        BROWSER_COOKIE_NAME=f"{prefix}authsrv-browser",
        REMEMBER_COOKIE_NAME="",  # none: Flask-Login would read one that we never set
        SESSION_COOKIE_SECURE=https,
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_REFRESH_EACH_REQUEST=False,
        SESSION_PROTECTION=None,  # it signs a phone out whenever its address changes
        # The cookie outlasts its session, so that a form which is open by then is not lost.
        PERMANENT_SESSION_LIFETIME=sessions.LIFETIME + timedelta(days=1),
        WTF_CSRF_CHECK_DEFAULT=False,
        WTF_CSRF_SSL_STRICT=False,  # it refuses browsers that send no Referer
        WTF_CSRF_TIME_LIMIT=None,
    )
    LoginManager(app, add_context_processor=False).user_loader(_load)
    _csrf.init_app(app)
    app.before_request(partial(_require_session_and_csrf, signed_out))
    app.after_request(_set_browser_cookie)


def public(view: MarkedView) -> MarkedView:
    """Open a page to people who are not signed in."""
    view.is_public = True  # type: ignore[attr-defined]
    return view


def cancels(view: MarkedView) -> MarkedView:
    """Mark a view that only cancels what this browser began, so that it works in any tab.

    It needs neither a session nor a CSRF token, as its address holds an id that no other site has.
    """
    view.only_cancels = True  # type: ignore[attr-defined]
    return view


def signed_in() -> BrowserSession | None:
    return cast("BrowserSession | None", getattr(current_user, "session", None))


def me() -> BrowserSession:
    found = signed_in()
    assert found, "only public views have no session"
    return found


def came_from_operators_login() -> bool:
    found = signed_in()
    return bool(found and found.method.kind == "external" and node().settings.offers("external"))


def is_fresh() -> bool:
    return is_recent(me().confirmed_at or me().authenticated_at, now(), sessions.FRESH_FOR)


def sign_in(secret: str) -> None:
    """Replace the cookie, keeping only what forms that are still open need.

    The new CSRF token depends on the browser and the account. It is unknown to whoever saw the
    signed-out one, and a form in another tab still works after its owner signs in again.
    """
    kept = {
        name: session[name] for name in (_SIGNED_OUT_CSRF, LAST_AUTHORIZATION) if name in session
    }
    if "_user_id" not in session and "csrf_token" in session:
        kept[_SIGNED_OUT_CSRF] = session["csrf_token"]
    user = _load(secret)
    if not (user and user.session):
        raise Forbidden("This browser was signed out. Sign in again.")
    owner = f"{browser()} {user.session.user_id}"
    session.clear()
    session.update(kept, csrf_token=derived_secret("csrf", node().secret_key.encode(), owner))
    session["account"] = user.session.user_id  # tells whose a form is after the session ends
    session.permanent = True
    login_user(user)


def forget_sign_in() -> None:
    """Empty the cookie. Open pages can still do what needs no account, such as signing out."""
    token = session.get("csrf_token")
    session.clear()
    if token:
        session[_SIGNED_OUT_CSRF] = token


@per_request
def browser() -> str:
    """Return this browser's secret. It outlives sessions, and flows and codes are bound to it."""
    sent = request.cookies.get(current_app.config["BROWSER_COOKIE_NAME"], "")
    return sent if re.fullmatch(r"br-[\w-]{43}", sent, re.ASCII) else new_secret("br")


def session_binding(purpose: Purpose, *subject: str) -> Binding:
    """Bind a challenge to this browser's present session, and to what it confirms, if anything."""
    return Binding(purpose, " ".join([browser(), me().id, *subject]))


def local_path(path: str | None) -> str:
    """Return `path` if it stays on this site, and the home page otherwise."""
    # Browsers read a backslash as a slash, and skip tabs and line breaks.
    return path if path and re.fullmatch(r"/(?!/)[!-\[\]-~]{0,500}", path) else HOME


def next_page(default: str = HOME) -> str:
    """Return the page that this request's form or address says to go on to."""
    return local_path(request.form.get("next") or request.args.get("next") or default)


def this_page() -> str:
    """The page to come back to: after a POST, the one that held the form."""
    if request.method != "POST":
        return local_path(request.full_path.rstrip("?"))
    return local_path(re.sub(r"^https?://[^/]*", "", request.referrer or ""))


def to_sign_in(next_path: str, **arguments: str) -> ResponseReturnValue:
    return redirect(url_for("signin.page", next=next_path, **arguments), 303)  # type: ignore[arg-type]


def _load(secret: str) -> _LoginUser | None:
    found = sessions.find_session(db(), secret, now())
    return _LoginUser(secret, found) if found else None


def _require_session_and_csrf(
    signed_out: Callable[[], ResponseReturnValue],
) -> ResponseReturnValue | None:
    if request.endpoint in (None, "static") or for_machine():
        return None
    view = current_app.view_functions[str(request.endpoint)]
    if getattr(view, "only_cancels", False):
        return None
    is_public = getattr(view, "is_public", False)
    if not is_public and not signed_in():
        return signed_out()
    try:
        _csrf.protect()
    except CSRFError:
        # A sign-in form may have been open since before another tab signed in. Its token is good
        # only for what needs no account, which rules out linking a method.
        if not (is_public and "link" not in request.args and sent_csrf_token(_SIGNED_OUT_CSRF)):
            raise
    return None


def sent_csrf_token(name: str = "csrf_token") -> bool:
    """Return whether the request has the token that the cookie holds under this name."""
    sent = request.form.get("csrf_token") or request.headers.get("X-CSRFToken")
    try:
        validate_csrf(sent, token_key=name)
    except ValueError:  # WTForms' ValidationError
        return False
    return True


def _set_browser_cookie(response: Response) -> Response:
    if "browser" in g:
        response.set_cookie(
            current_app.config["BROWSER_COOKIE_NAME"],
            g.browser,
            max_age=sessions.BROWSER_MEMORY,
            secure=node().settings.on_https,
            httponly=True,
            samesite="Lax",
        )
    return response
