"""The errors that are raised on purpose. The web layer turns each into a page or JSON."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class RequestError(Exception):
    """The request cannot be granted.

    The message is public: it is for a person, and says what to do next. The cause is private: it
    goes to the log, for the operator, and must hold no secret.
    """

    status = 400
    code = "invalid_request"
    message = ""  # a subclass that always says the same thing sets it here

    def __init__(
        self, message: str = "", retry_after: int = 5, *, code: str = "", cause: str | None = None
    ) -> None:
        self.message, self.code, self.cause = message or self.message, code or self.code, cause
        self.retry_after = retry_after  # seconds, for a 429 or a 503

    def __str__(self) -> str:
        return self.message  # which `about_field` may have changed


class InvalidToken(RequestError):
    """The bearer token is missing, or is no good here (RFC 6750 §3.1)."""

    status = 401
    code = "invalid_token"


class Forbidden(RequestError):
    status = 403
    code = "forbidden"


class NotFound(RequestError):
    """A record is missing or is someone else's. The caller must not be able to tell which."""

    status = 404
    code = "not_found"


class Conflict(RequestError):
    status = 409
    code = "conflict"


class TooMany(RequestError):
    status = 429
    code = "too_many_requests"


class Unavailable(RequestError):
    """Something we depend on did not answer. Nothing was decided, so trying again is safe."""

    status = 503
    code = "temporarily_unavailable"


@contextmanager
def about_field(name: str) -> Iterator[None]:
    """Begin the message of any refusal in this block with the field that caused it."""
    try:
        yield
    except RequestError as refusal:
        if refusal.status < 500:
            refusal.message = f"{name}: {refusal.message}"
        raise


@contextmanager
def refusing_invalid(whole: str = "body") -> Iterator[None]:
    """Refuse what fails pydantic's validation in this block, naming the field or the `whole`."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))[:60]
        raise RequestError(f"{field or whole}: {fault['msg']}.") from None
