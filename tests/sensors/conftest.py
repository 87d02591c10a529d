from tests.client.conftest import jobs  # noqa: F401
