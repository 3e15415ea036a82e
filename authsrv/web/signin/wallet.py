"""Sign-In with Ethereum (EIP-4361): the JSON that static/wallet.js calls."""

from datetime import timedelta

from flask import Blueprint
from pydantic import BaseModel

from authsrv.core.rate_limits import RateLimit
from authsrv.domain.accounts import verification
from authsrv.domain.accounts.challenges import Binding
from authsrv.domain.accounts.users import Proof
from authsrv.web.client_ip import limit
from authsrv.web.context import db, node
from authsrv.web.forms import json_body
from authsrv.web.session import public
from authsrv.web.signin.intent import finish, read_intent

blueprint = Blueprint("wallet", __name__, url_prefix="/login/wallet")

CHALLENGES = RateLimit("wallet sign-ins", 120, timedelta(minutes=1))


class Wallet(BaseModel):
    address: str
    chain_id: int


class Signed(BaseModel):
    challenge_id: str
    signature: str
    can_switch: bool = False


@blueprint.post("/challenge")
@public
def challenge() -> dict[str, str]:
    return write_message(read_intent().begin())


@blueprint.post("/verify")
@public
def verify() -> dict[str, str]:
    intent = read_intent()
    return {"redirect": finish(intent, redeem_signature(intent.binding))}


@blueprint.app_errorhandler(verification.SwitchChain)
def ask_to_switch(switch: verification.SwitchChain) -> dict[str, list[int]]:
    return {"switch_to": switch.chain_ids}


def write_message(asked: verification.ChallengeRequest) -> dict[str, str]:
    wallet = json_body(Wallet)
    limit(CHALLENGES)
    opened = verification.write_message(node(), db(), asked, wallet.address, wallet.chain_id)
    return {"challenge_id": opened.id, "message": opened.expected}


def redeem_signature(binding: Binding) -> Proof:
    signed = json_body(Signed)
    proof, _ = verification.redeem_signature(
        node(), db(), signed.challenge_id, binding, signed.signature, can_switch=signed.can_switch
    )
    return proof
