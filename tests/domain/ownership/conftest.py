import pytest

from tests.support.markets import OnChain, OperatorsApi, OurDatabase


@pytest.fixture
def ours():
    return OurDatabase()


@pytest.fixture
def api():
    with OperatorsApi() as running:
        yield running


@pytest.fixture
def on_chain(chain):
    return OnChain(chain)


@pytest.fixture(params=["ours", "api", "on_chain"])
def market(request):
    return request.getfixturevalue(request.param)
