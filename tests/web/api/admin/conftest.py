import pytest

from tests.support.admin import Admin
from tests.support.writes import trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site)


@pytest.fixture
def admin(site):
    return Admin(site)
