import pytest


@pytest.fixture
def site(make_site):
    return make_site(listen=True)
