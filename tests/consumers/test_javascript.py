"""The WebAssembly module in Firefox, Deno and Bun, and through bundlers."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

import policyport
from tests.conftest import ROOT
from tests.policies.modules import mlp
from tests.targets.wasm.engines import FIREFOX, run_in_chromium, run_in_firefox

pytestmark = [pytest.mark.consumers, pytest.mark.xdist_group("javascript consumers")]

NETWORK, OBS = mlp(4, 8, 2), [0.1, -0.2, 0.3, 0.4]
MAIN = f"""import {{ load }} from "./out/wasm/policy.mjs";
export default async () => [...(await load()).act({OBS})];
"""
VITE = """export default {
  base: "./",
  build: { assetsInlineLimit: 0, rollupOptions: {
    input: "main.mjs", preserveEntrySignatures: "strict", output: { entryFileNames: "main.mjs" } } },
};"""
WEBPACK = """module.exports = { mode: "production", entry: "./main.mjs", experiments: { outputModule: true },
  output: { filename: "main.mjs", library: { type: "module" } } };"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    policyport.export(NETWORK, folder / "out", obs_shape=(4,), to=["wasm"])
    (folder / "main.mjs").write_text(MAIN)
    (folder / "print.mjs").write_text(
        'import act from "./main.mjs"; console.log(JSON.stringify(await act()));'
    )
    (folder / "vite.config.mjs").write_text(VITE)
    (folder / "webpack.config.cjs").write_text(WEBPACK)
    return folder


def tool(folder, name, *arguments, check=True):
    if not (program := ROOT / ".releases/javascript/node_modules/.bin" / name).exists():
        pytest.skip("needs `make test-consumers`")
    offline = os.environ | {"DENO_NO_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1", "NO_COLOR": "1"}
    done = subprocess.run(
        [program, *arguments], cwd=folder, env=offline, capture_output=True, text=True, check=False
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def assert_acts(action):
    np.testing.assert_allclose(action, NETWORK(torch.tensor(OBS)).detach(), atol=1e-5)


@pytest.mark.parametrize("command", [("deno", "run", "--allow-read"), ("bun", "run")], ids=lambda x: x[0])
def test_another_runtime(project, command):
    assert_acts(json.loads(tool(project, *command, "print.mjs").stdout))


@pytest.mark.skipif(not FIREFOX, reason="needs Firefox")
def test_firefox(project):
    assert_acts(run_in_firefox(project / "main.mjs"))


def test_deno_sees_the_types(project):
    for obs, is_right in ((OBS, True), ("'text'", False)):
        (project / "typed.ts").write_text(
            f'import {{ load }} from "./out/wasm/policy.mjs";\n(await load()).act({obs});'
        )
        done = tool(project, "deno", "check", "typed.ts", check=is_right)
        assert ("not assignable" in done.stderr) != is_right


@pytest.mark.parametrize("command", [("vite", "build"), ("webpack",)], ids=lambda x: x[0])
def test_a_bundler_that_takes_the_module_along(project, command):
    shutil.rmtree(project / "dist", ignore_errors=True)
    tool(project, *command)
    assert_acts(run_in_chromium(project / "dist/main.mjs"))


@pytest.mark.parametrize(
    "command", [("esbuild", "--bundle", "--format=esm"), ("bun", "build")], ids=lambda x: x[0]
)
def test_a_bundler_that_leaves_it_behind_gets_advice_that_works(project, command):
    script = project / command[0] / "main.mjs"
    tool(project, *command, "main.mjs", f"--outfile={script}")
    with pytest.raises(RuntimeError, match="copy it beside the bundled script"):
        run_in_chromium(script)
    shutil.copy(project / "out/wasm/policy.wasm", script.parent)
    assert_acts(run_in_chromium(script))
