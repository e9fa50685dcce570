import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

pytest_plugins = ["tests.economies"]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import onnxruntime before policyport

ROOT = Path(__file__).parents[1]
# What only `make test-all` runs, besides tests marked slow: these paths, and users of these fixtures.
SLOW_PATHS = (
    *("serving", "packaging", "learn", "test_fuzz.py", "test_random_policies.py", "cli/test_commands.py"),
    *("targets/test_layers.py", "targets/c/test_instruction_sets.py", "targets/c/test_policies.py"),
    *("targets/test_savedmodel.py", "targets/test_formulas.py", "targets/test_onnx_nodes.py"),
    *("sources/rebuilding", "sources/test_decision_transformer.py", "sources/test_other_files.py"),
    *(f"sources/test_{name}.py" for name in ("cleanrl", "d3rlpy", "rllib", "torchrl", "tf_models")),
    *("robots/test_formats.py", "robots/test_walking.py", "bundle/test_leaks.py", "cli/test_bench.py"),
    *("verification/test_inputs.py", "verification/test_infinity.py", "sources/test_torchscript.py"),
    *("steps/test_left.py", "steps/test_vectors_and_zoo.py"),
)
SLOW_FIXTURES = {"corpus", "side_python", "release"}


@pytest.fixture(scope="session")
def corpus():
    """The folder of real checkpoints with their true actions."""
    if not os.environ.get("POLICYPORT_CORPUS"):
        pytest.skip("POLICYPORT_CORPUS is not set")
    return Path(os.environ["POLICYPORT_CORPUS"])


@pytest.fixture(scope="session")
def side_python():
    """Gives the interpreter of an environment that holds an old engine or framework."""

    def find(name):
        python = ROOT / ".venvs" / name / "bin" / "python"
        if not python.exists():
            pytest.skip(f"needs `make .venvs/{name}`")
        return python

    return find


def release_folder(name):
    if not (folder := ROOT / ".releases" / name).exists():
        pytest.skip(f"needs `make .releases/{name}`")
    return folder


@contextmanager
def _releases():
    packages = set()
    with pytest.MonkeyPatch.context() as patch:

        def use(package, name):
            patch.syspath_prepend(release_folder(name))
            packages.add(package)

        try:
            yield use
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
                del sys.modules[name]


@pytest.fixture
def release():
    """Makes one release of a package importable, for the length of a test."""
    with _releases() as use:
        yield use


@pytest.fixture(scope="session")
def with_d3rlpy():
    """Gives a context in which d3rlpy is importable. It pins Gymnasium, so it is not in `.venv`."""

    @contextmanager
    def context():
        with _releases() as use:
            use("gym", "gym-0.26.2")
            use("d3rlpy", "d3rlpy-2.8.1")
            yield

    return context


@pytest.fixture(scope="session")
def cli():
    """Runs the real command in a new process."""

    def run(*arguments, **keywords):
        command = [sys.executable, "-m", "policyport", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **keywords)

    return run


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, request):
    """Gives the bundle of a name, which is exported on first use. Tests that change one take a copy."""
    from tests.policies import bundles as table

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
def tf_serving_schemas():
    """Reads something with TensorFlow Serving's own protobuf classes."""
    folder = release_folder("tensorflow_serving_api-2.21.0")

    def read(*arguments):
        command = [sys.executable, ROOT / "tests/serving/tf_serving_schemas.py", *arguments]
        variables = os.environ | {"PYTHONPATH": str(folder)}
        result = subprocess.run(command, capture_output=True, text=True, check=False, env=variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return read


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Keeps compiled policies, the record of written C, and reports of failures out of the user's folders."""
    # The temporary folder is not one of pytest's, whose paths are too long to hold a socket.
    with tempfile.TemporaryDirectory() as temporary, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("TMPDIR", temporary)
        patch.setattr(tempfile, "tempdir", temporary)
        yield


def _is_slow(path):
    return any(path.is_relative_to(ROOT / "tests" / slow) for slow in SLOW_PATHS)


def pytest_ignore_collect(collection_path, config):
    """The quick tests need not import the frameworks of the slow ones."""
    return (config.option.markexpr.startswith("not slow") and _is_slow(collection_path)) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay on one worker unless they say otherwise, so its fixtures are built once."""
    for item in items:
        if _is_slow(item.path) or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
