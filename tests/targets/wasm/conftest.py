import functools

import pytest

import policyport
from tests.policies import all_policies
from tests.targets.wasm.engines import CHROMIUM, NODE, run_in_chromium, run_in_node


@pytest.fixture(scope="session", autouse=True)
def _wasm_extra():
    pytest.importorskip("ziglang")
    pytest.importorskip("wasmtime")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The folder that holds the bundles, and the scripts that import them."""
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="session")
def exported(site):
    """Gives the bundle of a row in the table of policies, which is exported once."""

    @functools.cache
    def export(name):
        subject = all_policies()[name](site)
        policyport.export(subject.source, site / name, to=["wasm"], **subject.options)
        return site / name

    return export


@pytest.fixture
def node():
    if NODE is None:
        pytest.skip("node is not installed")
    return run_in_node


@pytest.fixture
def chromium():
    if CHROMIUM is None:
        pytest.skip("chromium is not installed")
    return run_in_chromium
