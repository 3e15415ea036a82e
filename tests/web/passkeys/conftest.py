import pytest

from tests.support.passkeys import add_passkey, on_localhost
from tests.support.writes import Trader, trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site, **on_localhost())


@pytest.fixture
def trader(ada):
    return Trader.with_key(ada, daily_limit="100")


@pytest.fixture
def passkey(site, ada, trader):
    """Ada's passkey, a day old. Her browser has just signed in by email."""
    added = add_passkey(ada)
    site.clock.advance(hours=24)
    ada.sign_in()
    return added
