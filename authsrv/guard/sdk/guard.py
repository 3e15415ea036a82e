"""`Guard`: the rules that an operator declares, and the ASGI app that enforces them."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from limits.aio.storage import Storage
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from authsrv.guard import builtin_tools
from authsrv.guard.authsrv_client import AuthsrvClient
from authsrv.guard.callers import Caller, Credential
from authsrv.guard.config import Config, from_environment
from authsrv.guard.confirmation import Confirmation
from authsrv.guard.policy import Policy
from authsrv.guard.rate_limits import RateLimiter
from authsrv.guard.rules import CAN_WRITE, Callback, Read, Rule, ScopeOrder, Write
from authsrv.guard.sdk.declarations import Declarations
from authsrv.guard.sdk.middleware import enforce, passing_refusals
from authsrv.guard.sdk.routes import MAX_BODY_BYTES, Routes, limit_headers
from authsrv.guard.sealing import Sealer

if TYPE_CHECKING:
    from authsrv.guard.actions import Price
    from authsrv.guard.manifests import Catalog

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
Accepts = Sequence[Credential]

_CAN_READ: Accepts = ("app", "key", "custom")
_ANYONE: Accepts = ("none", "app", "key", "bootstrap", "custom")


class Guard:
    """Refuses every tool, resource and prompt of `server` until it is given a rule."""

    def __init__(
        self,
        server: MCPServer[Any],
        config: Config | None = None,
        *,
        read_scopes: Sequence[str] = ("mcp:read",),
        write_scopes: Sequence[str] = ("mcp:trade",),
        verify: Callback[Caller | None] | None = None,
        rate_limit: str = "60/minute",
        rate_store: str | Storage = "memory://",
    ) -> None:
        config = config or from_environment()
        self._server = server
        self._scopes = ScopeOrder(tuple(read_scopes), tuple(write_scopes))
        self._rules = Declarations(server)
        self._authsrv = AuthsrvClient(config)
        self._checks: list[Callback[object]] = []
        self._routes = Routes(server, config, self._scopes, self._rules, self._authsrv, verify)
        limiter = RateLimiter(rate_limit, rate_store, config.resource)
        writes = Confirmation(self._authsrv, Sealer(config.client_secret))
        policy = Policy(
            self._rules, self._scopes, self._checks, limiter, writes, config.metadata_url
        )
        self._middleware = partial(enforce, policy, self._rules.writing_tool)
        server.middleware.append(self._middleware)
        for name in ("call_tool", "read_resource", "get_prompt"):
            setattr(server, name, passing_refusals(getattr(server, name)))

    def public(self, *, accepts: Accepts = _ANYONE) -> Callable[[F], F]:
        """Needs no credential."""
        return self._declare(Rule("public", tuple(accepts), None))

    def read(self, *, scope: str | None = None, accepts: Accepts = _CAN_READ) -> Callable[[F], F]:
        """Spends nothing, and needs a scope that does not write."""
        return self._declare(Rule("read", tuple(accepts), self._scopes.for_read(scope)))

    def setup(
        self, *, scope: str | None = None, accepts: Accepts = ("bootstrap",)
    ) -> Callable[[F], F]:
        """Sets an agent up and spends nothing. `scope` is what any other credential needs."""
        others = set(accepts) != {"bootstrap"}
        needed = self._scopes.for_read(scope) if others else "setup"
        return self._declare(Rule("setup", tuple(accepts), needed))

    def write(
        self,
        describe: Callback[Write],
        *,
        scope: str | None = None,
        accepts: Accepts = CAN_WRITE,
        may_ask: bool = False,
    ) -> Callable[[F], F]:
        """Runs only when authsrv says so. `describe` gets the tool's arguments that it names."""
        needed = self._scopes.for_write(scope)
        return self._declare(Rule("write", tuple(accepts), needed, describe, may_ask=may_ask))

    def depends(
        self,
        decide: Callback[Read | Write],
        *,
        actions: Sequence[str] = (),
        accepts: Accepts = _CAN_READ,
        may_ask: bool = False,
    ) -> Callable[[F], F]:
        """A read or a write, as `decide` finds. Owners choose among `actions` to set limits."""
        least = self._scopes.for_read(None)
        return self._declare(
            Rule("depends", tuple(accepts), least, decide, tuple(actions), may_ask)
        )

    def actions(
        self,
        catalog: "Catalog",
        *,
        price: "Price",
        accepts: Accepts = _CAN_READ,
        may_ask: bool = False,
    ) -> Callable[[F], F]:
        """For a tool that takes `action` and `params`: each action's manifest gives its rule."""
        from authsrv.guard.actions import decider  # manifests are slow to import

        for finding in catalog.findings:
            log.error("No action of this manifest is callable. %s", finding)
        writes = [name for name, action in catalog.actions.items() if not action.read_only]
        decide = decider(catalog, price, self._scopes.for_write(None))
        return self.depends(decide, actions=writes, accepts=accepts, may_ask=may_ask)

    def check(self, function: F) -> F:
        """Show `function` the `Call` before any tool runs. It refuses by raising `Refusal`."""
        self._checks.append(function)
        return function

    def add_onboarding_tools(self) -> None:
        """The four steps by which a headless agent gets a key. Not for signed-in apps."""
        for name, tool in builtin_tools.onboarding_tools(self._authsrv).items():
            self._server.tool(name)(self.public(accepts=("none", "key", "bootstrap"))(tool))

    def add_revoke_tool(self) -> None:
        """`revoke_agent_access`, by which any connection can end itself."""
        rule = self.setup(accepts=("app", "key", "bootstrap"))
        self._server.tool()(rule(builtin_tools.revoke_tool(self._authsrv)))

    def app(self) -> Starlette:
        """The ASGI app. Its lifespan must run."""
        # Last, so that no other middleware can change a call after it has been judged.
        self._server.middleware.remove(self._middleware)
        self._server.middleware.append(self._middleware)
        # Any Host and Origin will do: nothing here trusts a cookie or where a request comes from.
        sdk_app = self._server.streamable_http_app(
            stateless_http=True,
            json_response=True,
            max_request_body_size=MAX_BODY_BYTES,
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        )
        _, *custom_routes = sdk_app.routes
        cors = Middleware(
            CORSMiddleware,
            allow_origins=["*"],
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["WWW-Authenticate", "Retry-After"],
        )
        return Starlette(
            routes=[*self._routes.all(), *custom_routes],
            middleware=[Middleware(limit_headers), cors],
            lifespan=self._lifespan,
        )

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        for name in self._rules.without_a_rule():
            log.error("%s has no rule that fits it, so it is hidden and refused.", name)
        writes = {
            name
            for tool, rule in self._rules.tools()
            if rule and rule.decide
            for name in rule.actions or [tool.name]
        }
        async with (
            self._authsrv.open(),
            self._server.session_manager.run(),
            anyio.create_task_group() as background,
        ):
            background.start_soon(self._authsrv.declare, sorted(writes))
            yield
            background.cancel_scope.cancel()

    def _declare(self, rule: Rule) -> Callable[[F], F]:
        def decorate(function: F) -> F:
            self._rules.declare(function, rule)
            return function

        return decorate
