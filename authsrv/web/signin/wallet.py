"""Sign-In with Ethereum (EIP-4361): the JSON that static/wallet.js calls."""

from datetime import timedelta

from flask import Blueprint
from pydantic import BaseModel

from authsrv.core.rate_limits import RateLimit
from authsrv.domain.accounts import verification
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


@blueprint.post("/challenge")
@public
def challenge() -> dict[str, str]:
    wallet, asked = json_body(Wallet), read_intent().begin()
    limit(CHALLENGES)
    opened = verification.write_message(node(), db(), asked, wallet.address, wallet.chain_id)
    return {"challenge_id": opened.id, "message": opened.expected}


@blueprint.post("/verify")
@public
def verify() -> dict[str, str]:
    signed, intent = json_body(Signed), read_intent()
    proof, _ = verification.redeem_signature(
        node(), db(), signed.challenge_id, intent.binding, signed.signature
    )
    finish(intent, proof)
    return {"redirect": intent.next}
