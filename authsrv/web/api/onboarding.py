"""Getting a new agent and its key without a browser."""

from authsrv.core.rate_limits import Payer, relayed
from authsrv.domain.keys import onboarding_steps as steps
from authsrv.domain.keys.onboarding import Onboarded
from authsrv.domain.resources.models import Resource
from authsrv.web.api.endpoint import Auth, endpoint
from authsrv.web.client_ip import payer
from authsrv.web.context import db, node


@endpoint("POST", "/onboarding/email/start", Auth.ANYONE)
def start_email_onboarding(caller: Resource | None, body: steps.EmailStart) -> steps.Started:
    """Mail a code that says what it grants."""
    return steps.start_by_email(node(), db(), caller, body, _payer(caller, body))


@endpoint("POST", "/onboarding/email/complete", Auth.ANYONE)
def complete_email_onboarding(caller: Resource | None, body: steps.EmailAnswer) -> Onboarded:
    """Trade the code for a new agent, its key and a bootstrap token."""
    return steps.complete_by_email(node(), db(), body)


@endpoint("POST", "/onboarding/wallet/start", Auth.ANYONE)
def start_wallet_onboarding(caller: Resource | None, body: steps.WalletStart) -> steps.Started:
    """Write a message that says what signing it grants."""
    return steps.start_by_wallet(node(), db(), caller, body, _payer(caller, body))


@endpoint("POST", "/onboarding/wallet/complete", Auth.ANYONE)
def complete_wallet_onboarding(caller: Resource | None, body: steps.WalletAnswer) -> Onboarded:
    """Trade the signature for a new agent, its key and a bootstrap token."""
    return steps.complete_by_wallet(node(), db(), body)


def _payer(caller: Resource | None, body: steps.Start) -> Payer:
    """A resource calls for all its users from one address, so charge the user that it names."""
    return relayed(body.caller_address or "", caller.id) if caller else payer()
