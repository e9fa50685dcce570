import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy import bundles as table
from tests.deploy.servers import running


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, request):
    """Gives the bundle of a name, which is exported on first use. Tests that change one take a copy."""
    root = tmp_path_factory.mktemp("bundles")

    def find(name):
        if not (root / name).exists():
            corpus = request.getfixturevalue("corpus") if name in table.CORPUS else None
            table.export(name, root / name, corpus)
        return root / name

    return find


@pytest.fixture
def copy_of(bundles, tmp_path):
    return lambda name, folder="policy": shutil.copytree(bundles(name), tmp_path / folder)


@pytest.fixture(scope="session")
def server(bundles):
    with running(*map(bundles, table.served())) as started:
        yield started


@pytest.fixture(scope="session")
def tf_serving_schemas(side_python):
    """Reads something with TensorFlow Serving's own protobuf classes."""

    def read(*arguments):
        script = Path(__file__).with_name("tf_serving_schemas.py")
        command = [side_python("tensorflow-serving"), script, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return read
