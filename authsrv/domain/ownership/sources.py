"""The outside sources of ownership that a node's settings name."""

from authsrv.core.node import Node
from authsrv.domain.agents.models import SourceKind
from authsrv.domain.ownership.agents_api import AgentsApi
from authsrv.domain.ownership.answers import Source
from authsrv.domain.ownership.erc721 import Erc721Registry


class Sources(dict[SourceKind, Source]):
    agents_api: AgentsApi | None = None
    registry: Erc721Registry | None = None

    def __init__(self, node: Node) -> None:
        url, token = node.settings.agents_url, node.settings.agents_token
        if url and token:
            self[SourceKind.API] = self.agents_api = AgentsApi(url, token, node.clock)
        if name := node.settings.agent_registry:
            self[SourceKind.REGISTRY] = self.registry = Erc721Registry(name, node.chains)


def sources_of(node: Node) -> Sources:
    return node.shared(Sources)
