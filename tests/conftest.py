import gc
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

# Test workers share few cores, and these policies are too small for threads to help.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import onnxruntime before policyport

import platform
import shlex

import pytest

ROOT = Path(__file__).parents[1]
# zig takes half a minute to build its libc, so all workers and runs share one cache.
os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(ROOT / ".pytest_cache" / "zig"))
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
def _private_cache(tmp_path_factory):
    """Keeps compiled policies, and the record of written C, out of the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _precompiled_intrinsics(tmp_path_factory):
    """Reading immintrin.h is half of gcc's work on a small policy. The toolchains' tests still read it."""
    from policyport.runtime.c.compiler import FLAGS

    header = tmp_path_factory.mktemp("headers") / "intrinsics.h"
    header.write_text("#include <immintrin.h>\n")
    header.with_suffix(".h.gch").mkdir()  # gcc takes the one that suits its flags
    commands = [
        ["gcc", *FLAGS, level, "-march=native", "-fPIC", "-c", header, "-o", f"{header}.gch/{level}"]
        for level in ("-O0", "-O2")
    ]
    is_usable = platform.machine() == "x86_64" and shutil.which("gcc") and not os.environ.get("CC")
    with pytest.MonkeyPatch.context() as patch:
        if is_usable and not any(
            subprocess.run(x, capture_output=True, check=False).returncode for x in commands
        ):
            patch.setenv("CC", shlex.join(["gcc", "-include", str(header)]))
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_compiler(request):
    """Optimising a small policy takes longer than running it, and in C99 changes no bit of its results."""
    from policyport.runtime.c import compiler, library

    def load_library(source, beside=None):
        is_small = len(source) < 300_000 and b"_WEIGHTS_FILE" not in source
        with mock.patch.object(compiler, "FLAGS", (*compiler.FLAGS, "-O0") if is_small else compiler.FLAGS):
            return compiler.load_library(source, beside)

    with pytest.MonkeyPatch.context() as patch:
        if request.path.relative_to(ROOT / "tests").parts[0] in ("sources", "frontends", "steps"):
            patch.setattr(library, "load_library", load_library)
        yield


@pytest.fixture(scope="session", autouse=True)
def long_episode_in_full():
    """Hundreds of exports have state, so their long episode is cut short. Gives a context to undo that."""
    from policyport.verification import budget

    whole = budget.LONG_EPISODE
    with mock.patch.object(budget, "LONG_EPISODE", 50):
        yield lambda: mock.patch.object(budget, "LONG_EPISODE", whole)


@pytest.fixture
def whole_long_episode(long_episode_in_full):
    with long_episode_in_full():
        yield


@pytest.fixture(scope="module", autouse=True)
def _settled_heap():
    """Scanning the imported frameworks for garbage, again and again, is a fifth of a small export."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay on one worker unless they say otherwise, so its fixtures are built once."""
    for item in items:
        is_in_slow_path = any(item.path.is_relative_to(ROOT / "tests" / path) for path in SLOW_PATHS)
        if is_in_slow_path or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
