"""The operator's API as a source of ownership. Agents are listed and created there too."""

import json
import logging
from collections.abc import Container, Iterable, Mapping, Sequence
from urllib.parse import urlsplit

from authsrv.core.clock import Clock, system_clock
from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.outbound.fetch import FetchError
from authsrv.core.outbound.resilience import Throttle
from authsrv.core.text import MAX_NAME, one_line
from authsrv.domain.accounts.users import parse_identity
from authsrv.domain.agents.agents import (
    GONE,
    NO_REPLY,
    AgentListing,
    Owners,
    default_name,
    is_agent_id,
    is_registry_id,
)
from authsrv.guard.protocol.write_fields import shorten

log = logging.getLogger(__name__)

SECONDS = 5.0
MAX_MESSAGE = 300
_Answers = dict[str, object]  # the JSON for each agent's id


class AgentsApi:
    batch_size = 200

    def __init__(self, url: str, token: str, clock: Clock = system_clock) -> None:
        self.throttle = Throttle(clock)
        self._url = urlsplit(url)
        self._headers = {"Authorization": f"Bearer {token}"}

    def owners(self, ids: Sequence[str], expected: Container[str] = ()) -> Mapping[str, Owners]:
        answers = self._fetch_owners(ids)
        return NO_REPLY if answers is None else _read_owners(answers, expected)

    def claims(self, ids: Sequence[str], seconds: float | None = None) -> Mapping[str, Owners]:
        """Ask whether the API has taken over these local agents. Those it has not are `GONE`."""
        if (answers := self._fetch_owners(ids, seconds)) is None:
            return NO_REPLY
        return _read_owners({key: answers.get(key) or None for key in ids}, ())

    def _fetch_owners(self, ids: Sequence[str], seconds: float | None = None) -> _Answers | None:
        match self._post("owners", {"ids": [*ids]}, seconds):
            case 200, {"owners": dict(answers)}:
                return {key: answers[key] for key in ids if key in answers}
            case status, _:
                _log_unusable("owners", status)
        return None

    def list(self, identities: Iterable[str]) -> list[AgentListing]:
        match self._post("list", {"identities": sorted(identities)}):
            case 200, {"agents": [*entries]}:
                found = [listing for entry in entries if (listing := _listing(entry))]
                if len(found) == len(entries):  # a partial list would be mistaken for a full one
                    return [*{one.id: one for one in found if not _reserved(one.id)}.values()]
                _log_unusable("list", 200)
            case status, _:
                _log_unusable("list", status)
        raise Unavailable(
            "Your agents could not be loaded just now. Try again in a moment.",
            cause="the agents API gave no usable reply to /list",
        )

    def create(self, identities: Iterable[str], name: str) -> AgentListing:
        match self._post("create", {"identities": sorted(identities), "name": name}):
            case 200 | 201, entry if (listing := _listing(entry)) and not _reserved(listing.id):
                return listing
            case int(status), {"message": str(message)} if status // 100 == 4 and one_line(message):
                cause = f"the agents API refused /create with HTTP {status}"
                raise RequestError(shorten(one_line(message), MAX_MESSAGE), cause=cause)
            case status, _:
                _log_unusable("create", status)
        # The request may have been carried out although its reply was lost.
        raise Unavailable(
            "We could not confirm that the agent was created. "
            "Reload in a moment, and try again if it is not in your list.",
            cause="the agents API gave no usable reply to /create",
        )

    def _post(
        self, call: str, payload: object, seconds: float | None = None
    ) -> tuple[int | None, object]:
        """Post to the API, and return the reply's status and JSON. Either may be None."""
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{call}").geturl()
        try:
            reply = self.throttle.post_json(
                url, payload, headers=self._headers, seconds=seconds or SECONDS
            )
        except FetchError as error:
            log.warning("The agents API did not answer /%s: %s", call, error)
            return None, None
        try:
            return reply.status, json.loads(reply.body)
        except (ValueError, RecursionError):
            return reply.status, None


def _log_unusable(call: str, status: int | None) -> None:
    if status is not None:
        log.warning("The agents API's reply to /%s (HTTP %d) is not as documented", call, status)


def _read_owners(answers: _Answers, expected: Container[str]) -> dict[str, Owners]:
    read = {key: _owners(answer, expected) for key, answer in answers.items()}
    if unread := [key for key, owners in read.items() if owners is None]:
        message = "The agents API named no readable owner for %d agents, such as %r"
        log.warning(message, len(unread), unread[0])
    return {key: owners for key, owners in read.items() if owners is not None}


def _owners(answer: object, expected: Container[str]) -> Owners | None:
    """Parse an agent's owners. Return None if anything is unclear, since revoking is final."""
    match answer:
        case None:
            return GONE
        # An empty list is what a failed join gives; a backend that means "nobody" says null.
        case [_, *_]:
            names = map(str, answer)
            try:
                return Owners(frozenset(n if n in expected else parse_identity(n) for n in names))
            except RequestError:
                return None  # an identity that we cannot read may be the connected user's
    return None


def _listing(entry: object) -> AgentListing | None:
    match entry:
        case {"id": str() | int() as given, **rest} if not isinstance(given, bool):
            key, name = str(given), rest.get("name") or ""
            # An id is sent back to the backend, so it is never cleaned or cut.
            if is_agent_id(key) and isinstance(name, str):
                return AgentListing(key, shorten(one_line(name) or default_name(key), MAX_NAME))
    return None


def _reserved(key: str) -> bool:
    if reserved := is_registry_id(key):
        log.warning("The agents API may not use the id %r: its prefix is a registry's", key)
    return reserved
