"""Settings that save the tests time. `make demo` and `make check-installs` export without any of them."""

import gc
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import typing
from pathlib import Path
from unittest import mock

import pytest

TESTS = Path(__file__).parent
# Workers share few cores, and these policies are too small for threads to help.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# zig takes half a minute to build its libc, so all workers and runs share one cache.
os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(TESTS.parent / ".pytest_cache" / "zig"))
# Tianshou compiles its training helpers for each process, and JAX each op that it meets.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
gc.set_threshold(50_000)


def pytest_collection_finish():
    if torch_ops := sys.modules.get("torch._ops"):
        # It evaluates annotations thousands of times for each graph. This spelling of them is cached.
        torch_ops.Callable = typing.Callable
        # pytest listens to each logger that does not propagate, and this one then describes every graph.
        logging.getLogger("torch.__trace").propagate = True


def _all_but_the_weights(program):
    nodes = (node for module in program.graph_module.modules() for node in module.graph.nodes)
    return (
        program.graph_module.print_readable(print_output=False),
        str((program.graph_signature, program.range_constraints)),
        str([(node.meta.get("stack_trace"), node.meta.get("nn_module_stack")) for node in nodes]),
        str({name: x.tolist() for name, x in program.constants.items()}),
    )


@pytest.fixture(scope="session", autouse=True)
def _shared_graphs():
    """Many small policies differ only in their weights, so PyTorch's exporter converts their program once."""
    from policyport.frontends.pytorch import exporting, tracing

    graphs = {}

    def to_graph(program):
        if sum(x.numel() for x in (*program.state_dict.values(), *program.constants.values())) > 100_000:
            return exporting.to_graph(program)
        if (key := _all_but_the_weights(program)) not in graphs:
            graph = exporting.to_graph(program)
            graphs[key] = graph.clone()
            return graph
        graph = graphs[key].clone()
        for name, value in graph.graph.initializers.items():
            if name in program.state_dict:
                value.const_value = type(value.const_value)(program.state_dict[name], name=name)
        return graph

    with mock.patch.object(tracing, "to_graph", to_graph):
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
        if request.path.relative_to(TESTS).parts[0] in ("sources", "frontends", "steps"):
            patch.setattr(library, "load_library", load_library)
        yield


@pytest.fixture(scope="module", autouse=True)
def _plain_kernels(request):
    """oneDNN reorders an LSTM's weights at each call, which for one row takes longer than the LSTM."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name == "rebuilding":
            patch.setattr("torch.backends.mkldnn.enabled", False)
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
