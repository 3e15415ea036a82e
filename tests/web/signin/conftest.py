import pytest

from tests.support.google import scripted_google


@pytest.fixture(scope="session")
def _google():
    with scripted_google() as provider:
        yield provider


@pytest.fixture
def google(_google):
    yield _google
    _google.overrides.clear()
