"""What authsrv and the guard must read alike: a bearer token, and scopes."""

READ_SCOPE, TRADE_SCOPE = "mcp:read", "mcp:trade"  # those of a resource that defines none


def bearer_token(header: str) -> str:
    """Return the token in an Authorization header, or "" if its scheme is another."""
    scheme, _, token = header.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def implied_by(scope: str, order: tuple[str, ...]) -> tuple[str, ...]:
    """Return a scope and those before it. One that has been removed implies only itself."""
    return order[: order.index(scope) + 1] if scope in order else (scope,)
