"""`Guard`: the rules that an operator declares, and the ASGI app that enforces them."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from limits.aio.storage import Storage
from mcp.server.context import CallNext, HandlerResult
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette

from authsrv.guard.config import Config, from_environment
from authsrv.guard.http.asgi import MAX_BODY_BYTES
from authsrv.guard.http.guarded_server import GuardedServer, Responder
from authsrv.guard.http.routes import Origins, ResourceEndpoint
from authsrv.guard.policy.arguments import IDENTITY_ARGUMENTS, ArgumentRules
from authsrv.guard.policy.builtin_tools import onboarding_tools, revoke_tool
from authsrv.guard.policy.call_limits import DEFAULT_LIMIT, IN_MEMORY, RateLimiter
from authsrv.guard.policy.calls import Caller, CredentialKind
from authsrv.guard.policy.confirmation import Confirmation
from authsrv.guard.policy.functions import deciding, parameters_of
from authsrv.guard.policy.judge import Policy
from authsrv.guard.policy.offerings import Offerings
from authsrv.guard.policy.rules import (
    Callback,
    Kind,
    Outcome,
    Read,
    ScopeOrder,
    Write,
    make_rule,
    write_names,
)
from authsrv.guard.protocol.oauth import READ_SCOPE, TRADE_SCOPE
from authsrv.guard.protocol.sealing import Sealer
from authsrv.guard.sdk.authsrv_client import AuthsrvClient
from authsrv.guard.sdk.declarations import Declarations
from authsrv.guard.sdk.in_process import (
    Context,
    LocalServer,
    admit_judged,
    noting_not_run,
    passing_refusals,
)
from authsrv.guard.sdk.starlette_app import Lifespan, make_app
from authsrv.guard.sdk.testing import Rehearsal

if TYPE_CHECKING:
    from authsrv.guard.manifests import Catalog
    from authsrv.guard.manifests.actions import Price

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
Accepts = Sequence[CredentialKind] | None  # None: the default for that kind of rule


class Guard:
    """Refuses every tool, resource and prompt of `server` until it is given a rule."""

    def __init__(
        self,
        server: MCPServer[Any],
        config: Config | None = None,
        *,
        read_scopes: Sequence[str] = (READ_SCOPE,),
        write_scopes: Sequence[str] = (TRADE_SCOPE,),
        verify: Callback[Caller | None] | None = None,
        rate_limit: str = DEFAULT_LIMIT,
        rate_store: str | Storage = IN_MEMORY,
        allowed_hosts: Sequence[str] = (),
        allowed_origins: Sequence[str] = (),
        identity_arguments: Sequence[str] = IDENTITY_ARGUMENTS,
    ) -> None:
        if not isinstance(server, MCPServer):
            raise SystemExit(
                f"Guard takes an mcp.server.mcpserver.MCPServer, not a {type(server).__name__}. "
                "Put any other server behind `authsrv serve --gateway`."
            )
        config = config or from_environment()
        self._server, self._config = server, config
        self._scopes = ScopeOrder(tuple(read_scopes), tuple(write_scopes))
        self._rules, self._authsrv = Declarations(server), AuthsrvClient(config, verify)
        self._origins = Origins(config.resource, allowed_hosts, allowed_origins)
        self._policy = Policy(
            Offerings(self._rules, self._rules, self._scopes, ArgumentRules(identity_arguments)),
            RateLimiter(rate_limit, rate_store, config.resource),
            Confirmation(self._authsrv, Sealer(config.client_secret)),
        )
        self._rehearsal: Rehearsal | None = None
        server.middleware.append(self._middleware)
        for name in ("call_tool", "read_resource", "get_prompt"):
            setattr(server, name, passing_refusals(getattr(server, name)))

    def public(self, *, accepts: Accepts = None) -> Callable[[F], F]:
        """Needs no credential."""
        return self._declare("public", accepts=accepts)

    def read(self, *, scope: str | None = None, accepts: Accepts = None) -> Callable[[F], F]:
        """Spends nothing, and needs a scope that does not write."""
        return self._declare("read", scope=scope, accepts=accepts)

    def setup(self, *, scope: str | None = None, accepts: Accepts = None) -> Callable[[F], F]:
        """Sets an agent up and spends nothing. `scope` is what any other credential needs."""
        return self._declare("setup", scope=scope, accepts=accepts)

    def write(
        self,
        describe: Callback[Write],
        *,
        scope: str | None = None,
        accepts: Accepts = None,
        may_ask: bool = False,
        outcome: Callback[Outcome] | None = None,
    ) -> Callable[[F], F]:
        """Runs only when authsrv says so. `describe` gets the tool's arguments that it names."""
        more = {"decide": deciding(describe), "may_ask": may_ask, "outcome": outcome}
        return self._declare("write", parameters_of(describe), scope=scope, accepts=accepts, **more)

    def depends(
        self,
        decide: Callback[Read | Write],
        *,
        actions: Sequence[str] = (),
        accepts: Accepts = None,
        may_ask: bool = False,
        outcome: Callback[Outcome] | None = None,
    ) -> Callable[[F], F]:
        """A read or a write, as `decide` finds. Owners choose among `actions` to set limits."""
        more = {"decide": deciding(decide), "actions": tuple(actions), "may_ask": may_ask}
        wanted = parameters_of(decide)
        return self._declare("depends", wanted, accepts=accepts, outcome=outcome, **more)

    def actions(
        self,
        catalog: "Catalog",
        *,
        price: "Price",
        accepts: Accepts = None,
        may_ask: bool = False,
        outcome: Callback[Outcome] | None = None,
    ) -> Callable[[F], F]:
        """For a tool that takes `action` and `params`: each action's manifest gives its rule."""
        from authsrv.guard.manifests.actions import decider, priced_by  # slow to import

        for finding in catalog.findings:
            log.error("No action of this manifest is callable. %s", finding)
        decide = decider(catalog, priced_by(price), self._scopes.for_write(None))
        more = {"decide": decide, "actions": catalog.writes, "may_ask": may_ask}
        wanted = frozenset({"action", "params"})
        return self._declare("depends", wanted, accepts=accepts, outcome=outcome, **more)

    def resource(self, uri: str, rule: Callable[[Any], Any]) -> None:
        """Give a rule, such as `guard.read()`, to a resource that is not a function."""
        self._rules.stand_in_for(uri, rule(lambda: None))

    def check(self, function: F) -> F:
        """Show `function` the `Call` before any tool runs. It refuses by raising `Refusal`."""
        self._policy.checks.append(function)
        return function

    def add_onboarding_tools(self) -> None:
        """The four steps by which a headless agent gets a key. Not for signed-in apps."""
        self._policy.offered.builtins.update(onboarding_tools(self._authsrv, self._scopes))

    def add_revoke_tool(self) -> None:
        """`revoke_agent_access`, by which any connection can end itself."""
        self._policy.offered.builtins.update(revoke_tool(self._authsrv, self._scopes))

    def app(self, *, stateless_http: bool = True, **options: Any) -> Starlette:
        """The ASGI app. The options are the SDK's, such as `event_store`."""
        self._move_middleware_last()
        sdk_app = self._server.streamable_http_app(
            stateless_http=stateless_http,
            max_request_body_size=2 * MAX_BODY_BYTES,  # the guard has applied its own limit
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
            **options,
        )
        _, *own_routes = sdk_app.routes
        server, config = self._server, self._config
        upstream = LocalServer(server.session_manager, self._rules.can_stream, stateless_http)
        responder = Responder(config.issuer, config.resource, self._scopes)
        guarded = GuardedServer(self._policy, upstream, responder)
        name = server.title or server.name
        endpoint = ResourceEndpoint(
            self._authsrv, lambda _: guarded, responder, self._origins, name
        )
        return make_app(endpoint, config, Lifespan(self._running), own_routes)

    @contextmanager
    def testing(self, **caller: Any) -> Iterator[list[Write]]:
        """Let an in-memory `Client` call as a `Caller` with these fields. Yields its writes."""
        caller = {"agent_id": "test-agent", "credential": "app"} | caller
        caller.setdefault("scopes", self._scopes.all)
        self._move_middleware_last()
        self._rehearsal = Rehearsal(self._policy, Caller(**caller))
        try:
            yield self._rehearsal.writes
        finally:
            self._rehearsal = None

    async def _middleware(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        async def onward(ctx: Context) -> Any:
            name = str((ctx.params or {}).get("name"))
            tool = self._rules.writing_tool(name) if ctx.method == "tools/call" else None
            return await noting_not_run(tool, call_next(ctx))

        if self._rehearsal and ctx.request is None:
            return await self._rehearsal(ctx, onward)
        return await admit_judged(ctx, onward)

    def _move_middleware_last(self) -> None:
        """Put our middleware last, so that no other can change a call after it."""
        self._server.middleware.remove(self._middleware)
        self._server.middleware.append(self._middleware)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        for name in self._rules.without_a_rule():
            log.error("%s has no rule that fits it, so it is hidden and refused.", name)
        async with (
            self._authsrv.connected(write_names(self._rules.tools())),
            self._server.session_manager.run(),
        ):
            yield

    def _declare(
        self, kind: Kind, wanted: frozenset[str] | None = None, **more: Any
    ) -> Callable[[F], F]:
        rule = make_rule(kind, self._scopes, **more)

        def decorate(function: F) -> F:
            self._rules.declare(function, rule, wanted)
            return function

        return decorate
