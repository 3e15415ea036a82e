"""One line of what `authsrv check` prints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckResult:
    check: str
    ok: bool
    detail: str
    fix: str | None = None
