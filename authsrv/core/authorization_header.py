"""Reading the Authorization header."""

from werkzeug.datastructures import Authorization


def read_authorization(header: str | None) -> Authorization | None:
    """Parse the header, or return None. Werkzeug would raise on Basic that is not ASCII."""
    return Authorization.from_header(header) if header and header.isascii() else None
