import pytest

from tests.policies import bundles as table
from tests.serving.servers import running


@pytest.fixture(scope="session")
def server(bundles):
    with running(*map(bundles, table.served())) as started:
        yield started
