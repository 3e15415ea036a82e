"""Why an identity is being proved, and what happens once it is. The same for every method."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from flask import flash, request, url_for

from authsrv.core.errors import Forbidden
from authsrv.domain.accounts import verification
from authsrv.domain.accounts.challenges import Binding, Purpose
from authsrv.domain.accounts.step_up import Need, NeedsStepUp, require
from authsrv.domain.accounts.users import Proof
from authsrv.domain.admin.sign_in import link_identity, open_session
from authsrv.web.context import db, node
from authsrv.web.session import browser, local_path, me, sign_in, signed_in
from authsrv.web.step_up import assurance, keep


@dataclass(frozen=True)
class Intent:
    linking: bool
    next: str
    confirming: bool = False  # a signed-in person is proving afresh that the account is theirs

    @property
    def query(self) -> dict[str, Any]:
        """The query parameters that carry this intent to the next step."""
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
        require(db(), me().user_id, assurance(), Need.FRESH, "Link a sign-in method")
        return verification.ChallengeRequest(binding, "Your code to link this address", _LINK)


_SIGN_IN = "Sign in to manage your agents and the apps connected to them. This moves no funds."
_LINK = "Link this to the account that you are signed in to, as another way to sign in to it."


def read_intent() -> Intent:
    query = request.args
    return Intent("link" in query, local_path(query.get("next")), "confirm" in query)


def finish(intent: Intent, proof: Proof) -> str:
    """Link the identity or sign in with it, commit, and return the path to go to next."""
    if intent.linking:
        return link(proof, intent.next)
    user_agent = request.user_agent.string
    secret = open_session(
        node(), db(), proof, browser(), user_agent, signed_in(), confirming=intent.confirming
    )
    db().commit()
    sign_in(secret)
    return intent.next


def link(proof: Proof, next_path: str) -> str:
    """Link the identity, or keep its proof until the account's passkey has confirmed that."""
    try:
        # `Intent.begin` required a fresh sign-in, and proving the identity may have taken a while.
        added = link_identity(node(), db(), replace(assurance(), fresh=True), proof, browser())
    except NeedsStepUp as needed:
        form = {name: [value] for name, value in asdict(proof).items() if isinstance(value, str)}
        url = url_for("confirm.link_proved", next=next_path)
        return keep(me().user_id, needed.action, needed.missing, url=url, form=form, page=next_path)
    db().commit()
    flash("Linked. You can now sign in with it." if added else "That was already linked.")
    return next_path
