"""Reading a credential, and telling a client to sign in or to ask for more access."""

from authsrv.guard.callers import Caller
from authsrv.guard.refusals import DeadCredential, HttpRefusal, InsufficientScope, NoCredential
from authsrv.guard.rules import ScopeOrder

_MAX_TOKEN_LENGTH = 8192


def presented_token(headers: list[tuple[bytes, bytes]]) -> str | None:
    tokens = {value.decode("latin-1").strip() for name, value in headers if name == b"x-api-key"}
    for value in (value.decode("latin-1") for name, value in headers if name == b"authorization"):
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


def is_openai(who: Caller, user_agent: str) -> bool:
    """Recognize ChatGPT and Codex, which must be challenged inside a result and not by a 403.

    ChatGPT steps up only on such a challenge. Codex never does, and hides the text of a 403.
    """
    says_so = user_agent.lower().startswith(("openai-mcp", "chatgpt", "codex"))
    if says_so and who.credential in ("none", "app"):
        return True
    return who.client_id.startswith("https://chatgpt.com/")
