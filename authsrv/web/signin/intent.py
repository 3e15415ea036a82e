"""Why an identity is being proved, and what happens once it is. The same for every method."""

from dataclasses import dataclass
from typing import Any

from flask import flash, request

from authsrv.core.errors import Forbidden
from authsrv.domain.accounts import sessions, users, verification
from authsrv.domain.accounts.challenges import Binding, Purpose
from authsrv.domain.accounts.models import BrowserSession
from authsrv.domain.accounts.users import Proof
from authsrv.domain.connections import notices
from authsrv.web.context import db, node, now
from authsrv.web.session import browser, local_path, me, require_fresh, sign_in, signed_in


@dataclass(frozen=True)
class Intent:
    linking: bool
    next: str
    confirming: bool = False  # a signed-in person is proving afresh that the account is theirs

    @property
    def query(self) -> dict[str, Any]:
        """Carries the intent from one step to the next."""
        flags = {"link": self.linking, "confirm": self.confirming}
        return {"next": self.next, **{name: "1" for name, is_set in flags.items() if is_set}}

    @property
    def binding(self) -> Binding:
        if not self.linking:
            return Binding(Purpose.SIGN_IN, browser())
        if not signed_in():
            raise Forbidden("Sign in before you link another method.")
        return Binding(Purpose.LINK, f"{browser()} {me().id}")

    def begin(self) -> verification.ChallengeRequest:
        binding = self.binding
        if not self.linking:
            return verification.ChallengeRequest(binding, "Your sign-in code", _SIGN_IN)
        require_fresh()
        return verification.ChallengeRequest(binding, "Your code to link this address", _LINK)


_SIGN_IN = "Sign in to manage your agents and the apps connected to them. This moves no funds."
_LINK = "Link this to the account that you are signed in to, as another way to sign in to it."


def read_intent() -> Intent:
    query = request.args
    return Intent("link" in query, local_path(query.get("next")), "confirm" in query)


def finish(intent: Intent, proof: Proof) -> None:
    """Link the identity or sign in with it, and commit."""
    if intent.linking:
        _link(proof)
    else:
        _sign_in(proof, intent.confirming)


def _link(proof: Proof) -> None:
    sessions.lock_session(db(), me())
    if added := users.link(db(), me().user_id, proof, now()):
        notices.linked(node(), db(), me().user_id, proof)
    _remember(me().user_id, proof)
    db().commit()
    flash("Linked. You can now sign in with it." if added else "That was already linked.")


def _sign_in(proof: Proof, confirming: bool) -> None:
    earlier = signed_in()
    is_new = not users.user_id_of(db(), proof.identity)
    would_join = users.user_id_of(db(), proof.vouches_for) if is_new and proof.vouches_for else None
    user = users.get_or_create_user(db(), proof, now(), sign_up=node().settings.allow_signup)
    if earlier:
        # Or someone who offers the method that they meant to link would land in a new account.
        if confirming and user.id != earlier.user_id:
            raise Forbidden(
                "That is not a sign-in method of this account. Use one that is, or sign out to"
                " switch accounts."
            )
        sessions.end_sessions(db(), earlier.user_id, BrowserSession.id == earlier.id)
    if user.id == would_join:
        notices.linked(node(), db(), user.id, proof)
    secret = sessions.start_session(db(), user.id, proof.identity, request.user_agent.string, now())
    _remember(user.id, proof)
    db().commit()
    sign_in(secret)


def _remember(user_id: str, proof: Proof) -> None:
    kind, _, address = (proof.vouches_for or proof.identity).partition(":")
    if kind == "email":
        sessions.remember_browser(db(), browser(), user_id, address, now())
