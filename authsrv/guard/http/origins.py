"""Where requests may come from. A web page could reach a loopback resource by DNS rebinding."""

from collections.abc import Collection
from urllib.parse import urlsplit

from authsrv.guard.addresses import Networks
from authsrv.guard.config import LOOPBACK
from authsrv.guard.refusals import HttpRefusal


class Origins:
    """A public resource takes any Host and Origin, because no cookie or address lets anyone in."""

    def __init__(
        self,
        resource: str,
        hosts: Collection[str],
        origins: Collection[str],
        proxies: Networks = (),
    ) -> None:
        self.proxies = proxies  # those whose X-Forwarded-For is believed
        self._checked = urlsplit(resource).hostname in LOOPBACK
        self._hosts = {*LOOPBACK, *(_hostname(host) for host in hosts)}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    def check(self, host: str, origin: str) -> None:
        if not self._checked:
            return
        if host and _hostname(host) not in self._hosts:
            raise HttpRefusal(
                "This server is on loopback, and allowed_hosts lacks this Host.", status=421
            )
        if origin and origin.lower() not in self._origins and _hostname(origin) not in LOOPBACK:
            message = "This server is on loopback, and allowed_origins lacks this Origin."
            raise HttpRefusal(message, status=403)


def _hostname(text: str) -> str:
    try:
        return urlsplit(text if "//" in text else f"//{text}").hostname or ""
    except ValueError:
        return ""
