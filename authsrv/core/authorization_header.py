"""Reading the Authorization header."""

from werkzeug.datastructures import Authorization


def read_authorization(header: str | None) -> Authorization | None:
    """None if it is malformed. Werkzeug alone raises ValueError on Basic that is not ASCII."""
    return Authorization.from_header(header) if header and header.isascii() else None
