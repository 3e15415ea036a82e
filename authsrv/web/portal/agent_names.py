"""Agents in pages and in addresses: ids come from outside, and two agents may share a name."""

from collections import defaultdict
from collections.abc import Iterable

from werkzeug.routing import BaseConverter, ValidationError

from authsrv.domain.activity.timeline import former_agents
from authsrv.domain.agents.agents import id_in_path, ownerships_of
from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.ownership.picker import Option
from authsrv.web.context import db, per_request
from authsrv.web.session import me

_TAG_LENGTH = 6


class AgentIdConverter(BaseConverter):
    def to_url(self, value: str) -> str:
        return id_in_path(value)

    def to_python(self, value: str) -> str:
        try:
            return bytes.fromhex(value[1:]).decode() if value.startswith("~") else value
        except ValueError:
            raise ValidationError from None


@per_request
def my_ownerships() -> list[Ownership]:
    return ownerships_of(db(), me().user_id)


def namesake_tags(agents: Iterable[Agent | Option]) -> dict[str, str]:
    """For each agent whose name another has too, return enough of its id to tell them apart."""
    by_name = defaultdict(list)
    for agent in agents:
        by_name[agent.name.casefold()].append(agent.id)
    tags: dict[str, str] = {}
    for ids in (ids for ids in by_name.values() if len(ids) > 1):
        ends = [one[-_TAG_LENGTH:] for one in ids]
        tags.update(zip(ids, ends if len(set(ends)) == len(ids) else ids, strict=True))
    return tags


def agent_label(agent_id: str, name: str) -> str:
    """Return an agent's present name, with a tag if it has a namesake.

    One that the signed-in user has lost keeps the name that it had then, or else `name`.
    """
    return _own_labels().get(agent_id) or _former_names().get(agent_id, name)


def agent_choices() -> list[tuple[str, str]]:
    """Return the id and label of each agent that the signed-in user owns or lately owned."""
    labels = _former_names() | _own_labels()
    return sorted(labels.items(), key=lambda choice: choice[1].casefold())


@per_request
def _own_labels() -> dict[str, str]:
    agents = [one.agent for one in my_ownerships()]
    tags = {key: f" ({tag})" for key, tag in namesake_tags(agents).items()}
    return {agent.id: agent.name + tags.get(agent.id, "") for agent in agents}


@per_request
def _former_names() -> dict[str, str]:
    return former_agents(db(), me().user_id)
