"""Builds a guarded endpoint from a gateway file, and registers its resource."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from authsrv.core.errors import RequestError, about_field
from authsrv.core.node import Node
from authsrv.domain.operator.servers import list_agents
from authsrv.domain.ownership.sources import source_of_new
from authsrv.domain.resources.models import DEFAULT_SCOPES
from authsrv.domain.resources.resources import (
    add_resource,
    canonical_url,
    find_resource,
    set_key_prefix,
)
from authsrv.gateway.accounts import SHARED, WHOSE_MONEY
from authsrv.gateway.authority import Introspect, LocalAuthority
from authsrv.gateway.backend import backends_of
from authsrv.gateway.file import Mistake, blaming, read_file
from authsrv.gateway.tool_rules import FileRules, checks_in
from authsrv.guard.http.guarded_server import GuardedServer, Responder
from authsrv.guard.http.routes import Origins, ResourceEndpoint
from authsrv.guard.policy.builtin_tools import onboarding_tools, revoke_tool
from authsrv.guard.policy.call_limits import RateLimiter
from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.confirmation import Confirmation
from authsrv.guard.policy.judge import Policy
from authsrv.guard.policy.offerings import Offerings
from authsrv.guard.policy.refusals import AccessDenied, NoCredential
from authsrv.guard.policy.rules import ScopeOrder, write_names
from authsrv.guard.protocol.addresses import LOOPBACK_HOSTS
from authsrv.guard.protocol.sealing import Sealer


class Gateway:
    """One file, checked. Making it runs the file's code, and changes nothing."""

    def __init__(self, node: Node, path: Path) -> None:
        file = read_file(path)
        self._node, self.path, self.file = node, path, file
        self.check_reachable_at(urlsplit(node.settings.issuer).hostname)
        with blaming("resource"):
            self.resource = canonical_url(file.resource or node.url("/mcp"))
        with node.session() as db:
            known = find_resource(db, self.resource)
        scopes = (known.scopes if known else DEFAULT_SCOPES).root
        order = ScopeOrder(*(tuple(s.name for s in scopes if s.writes is w) for w in (False, True)))
        for agent_id in file.agents:
            with blaming("agents", agent_id):
                source_of_new(node, agent_id)  # refuses the bare number of a registry's agent
        self.backends, self.code = backends_of(path.parent, file)
        self.rules = FileRules(file, self.code, order)
        verify = self.code.function(file.verify, "verify", takes=1) if file.verify else None
        self._authority = LocalAuthority(node, verify)
        self._owners: dict[str, str] = {}  # the user id that each listed agent must have

        responder = Responder(node.settings.issuer, self.resource, order)
        self._servers = self._guarded_servers(responder)
        proxies = node.settings.trusted_proxies
        self.endpoint = ResourceEndpoint(
            self._authority,
            self._server_for,
            responder,
            Origins(self.resource, file.allowed_hosts, file.allowed_origins, proxies),
            known.name if known else file.name or urlsplit(self.resource).netloc,
            public_tool_list=file.public_tool_list,
        )
        self.endpoint.views[f"{self.endpoint.folder}/health"] = self.endpoint.send_health

    def check_reachable_at(self, host: str | None) -> None:
        """Refuse to be reached from other machines, unless the file says whose money it guards."""
        if self.file.is_open_to_all and host not in LOOPBACK_HOSTS:
            raise Mistake((), WHOSE_MONEY)

    def register(self) -> None:
        """Add the resource if it is new, and commit its agents and the names of its writes."""
        file, now = self.file, self._node.clock()
        with about_field(str(self.path)), self._node.session.begin() as db:
            if (resource := find_resource(db, self.resource)) is None:
                with blaming("name"):
                    resource, _ = add_resource(db, self.resource, now, name=file.name)
            with blaming("agents"):
                owners = {agent_id: entry.owner for agent_id, entry in file.agents.items()}
                self._owners = list_agents(db, resource, owners or None, now)
            if file.key_prefix is not None:
                with blaming("key_prefix"):
                    set_key_prefix(resource, file.key_prefix)
            unpriced = {n: r for n, r in self.rules.tools().items() if not file.tools[n].is_priced}
            resource.declare_writes(write_names(self.rules.tools()), write_names(unpriced))
            self._authority.resource_id = resource.id

    @asynccontextmanager
    async def running(self, introspect: Introspect) -> AsyncIterator[None]:
        self._authority.introspect = introspect
        async with AsyncExitStack() as stack:
            for backend in self.backends.values():
                stack.push_async_callback(backend.transport.aclose)
            stack.push_async_callback(self._authority.aclose)
            yield

    def _server_for(self, who: Caller) -> GuardedServer:
        if not self.file.agents or who.credential == "none":
            if SHARED not in self._servers:
                raise NoCredential
            return self._servers[SHARED]
        # The credentials are the listed owner's, so they do not pass to whoever buys the agent.
        owner = self._owners.get(who.agent_id)
        if owner is None or (who.credential != "custom" and who.user_id != owner):
            raise AccessDenied("This server is set up for certain agents and owners only.")
        return self._servers[who.agent_id]

    def _guarded_servers(self, responder: Responder) -> dict[str, GuardedServer]:
        file, scopes, authority = self.file, responder.scopes, self._authority
        builtins = onboarding_tools(authority, scopes) if file.onboarding_tools else {}
        if file.revoke_tool:
            with blaming("revoke_tool"):
                builtins |= revoke_tool(authority, scopes)
        with blaming("rate_limit"):
            RateLimiter(file.rate_limit)
        with blaming("rate_store"):
            limiter = RateLimiter(file.rate_limit, file.rate_store, self.resource)
        writes = Confirmation(authority, Sealer(f"{self._node.secret_key} {self.resource}"))
        checks, servers = checks_in(file, self.code), {}
        for agent_id, backend in self.backends.items():
            offered = Offerings(self.rules, backend.lists, scopes, backend.arguments, builtins)
            policy = Policy(offered, limiter, writes, checks)
            servers[agent_id] = GuardedServer(policy, backend, responder)
        return servers


def check_paths(gateways: Sequence[Gateway], is_authsrvs: Callable[[str], bool]) -> None:
    """Refuse a gateway that would serve a path of authsrv's own, or of another gateway's."""
    for gateway in gateways:
        endpoint = gateway.endpoint
        for path in (*endpoint.views, f"{endpoint.tool_prefix}name"):
            others = [str(g.path) for g in gateways if g is not gateway and g.endpoint.find(path)]
            if is_authsrvs(path) and endpoint.find(path) != endpoint.send_metadata:
                others.append("authsrv")
            if others:
                advice = "Give the resource a folder of its own, such as /trading/mcp."
                raise RequestError(f"{gateway.path}: resource: {others[0]} serves {path}. {advice}")
