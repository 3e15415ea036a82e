import pytest

from tests.support.writes import trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site)
