from tests.support.clients import web  # noqa: F401 (a fixture)
