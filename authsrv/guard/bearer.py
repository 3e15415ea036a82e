"""Reading a credential, and telling a client to sign in or to ask for more access."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from authsrv.guard.callers import Caller
from authsrv.guard.refusals import DeadCredential, HttpRefusal, InsufficientScope, NoCredential
from authsrv.guard.rules import ScopeOrder

_MAX_TOKEN_LENGTH = 8192


def presented_token(headers: Headers) -> str | None:
    tokens = {value.strip() for value in headers.getlist("x-api-key")}
    for value in headers.getlist("authorization"):
        scheme, _, token = value.strip().partition(" ")
        if scheme.lower() == "bearer":
            tokens.add(token.strip())
    tokens.discard("")
    if len(tokens) > 1:  # RFC 6750 §3.1
        raise HttpRefusal("Two different credentials were sent. Send one.")
    if any(len(token) > _MAX_TOKEN_LENGTH for token in tokens):
        raise DeadCredential
    return tokens.pop() if tokens else None


def challenge(refusal: HttpRefusal, metadata_url: str, scopes: ScopeOrder) -> str:
    """RFC 6750 §3 and RFC 9728 §5.1. It names lower scopes too, as clients ask for just these."""
    needed = refusal.scope if isinstance(refusal, InsufficientScope) else scopes.all[0]
    fields = {"resource_metadata": metadata_url, "scope": " ".join(scopes.up_to(needed))}
    if not isinstance(refusal, NoCredential):  # §3.1: no error code if nothing was presented
        fields = {"error": refusal.error, "error_description": refusal.message, **fields}
    return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items())


def as_response(refusal: HttpRefusal, metadata_url: str, scopes: ScopeOrder) -> JSONResponse:
    headers = {"Cache-Control": "no-store"}
    if refusal.status in (429, 503):
        headers["Retry-After"] = str(refusal.retry_after)
    elif refusal.status in (401, 403):
        headers["WWW-Authenticate"] = challenge(refusal, metadata_url, scopes)
    body = {"error": refusal.error, "error_description": refusal.message}
    return JSONResponse(body, refusal.status, headers)


def is_chatgpt(who: Caller, user_agent: str) -> bool:
    """ChatGPT steps up on a challenge in a tool's result. Others ignore that and need the 403."""
    user_agent = user_agent.lower()
    if who.client_id.startswith("https://chatgpt.com/oauth/codex/") or "codex" in user_agent:
        return False
    if who.credential in ("none", "app") and user_agent.startswith(("openai-mcp", "chatgpt")):
        return True
    return who.client_id.startswith("https://chatgpt.com/")
