"""One real authsrv for all of the guard's tests, and guarded servers registered with it."""

import shutil
from contextlib import contextmanager

import pytest

from authsrv.demo.server import create_app
from tests.guard.harness import Authority
from tests.guard.hosts import HOSTS
from tests.guard.shop import GATEWAY_RULES, RULES, add_python_rules, make_shop
from tests.support.site import local_site
from tests.support.smtp import Mailbox


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def authority(tmp_path_factory, _sqlite_template):
    """On SQLite only. tests/gateway has the gateway's tests on both databases."""
    folder = tmp_path_factory.mktemp("authsrv")
    database_url = f"sqlite:///{shutil.copy(_sqlite_template, folder)}"
    with (
        Mailbox() as mailbox,
        local_site(database_url, mailbox, folder, listen=True, resource=None) as site,
    ):
        yield Authority(site)


@pytest.fixture(scope="session")
def spare(authority):
    """The settings of a registered server that nothing is serving."""
    return authority.register("https://spare.example/mcp")


@pytest.fixture(scope="session")
def demo(authority):
    with authority.deploy(create_app) as deployed:
        yield deployed


@contextmanager
def _shop(authority, host, rules):
    runs = []
    with authority.host(host, make_shop(runs), rules, extend=add_python_rules) as deployed:
        deployed.host = host
        deployed.ran = lambda holder: [name for agent, name in runs if agent == holder.agent_id]
        yield deployed


@pytest.fixture(scope="session")
def guard_shop(authority):
    with _shop(authority, "guard", RULES) as deployed:
        yield deployed


@pytest.fixture(scope="session")
def gateway_shop(authority):
    with _shop(authority, "gateway", GATEWAY_RULES) as deployed:
        yield deployed


@pytest.fixture(scope="module", params=HOSTS)
def shop(request):
    """The shop behind each host in turn. `shop.ran(holder)` lists what that agent ran."""
    return request.getfixturevalue(f"{request.param}_shop")
