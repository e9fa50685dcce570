import json
import os
import shutil

import numpy as np
import pytest

import policyport
from tests.support import HAS_COMPILER

pytestmark = pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")

QUICK = ("--seconds", "0.01", "--batch", "30")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A policy with memory and a dict observation."""
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.GRUCell(5, 4)

        def forward(self, obs, state):
            state = self.cell(torch.cat([obs["position"], obs["speed"]], dim=1), state)
            return state[:, :2], state

    folder = tmp_path_factory.mktemp("bench") / "bundle"
    example = {"position": np.zeros(3, np.float32), "speed": np.zeros(2, np.float32)}
    policyport.export(
        Net(), folder, to=["tflite", "c"], example=example, example_state=np.zeros(4, np.float32)
    )
    return folder


def test_reports_every_target_as_json(bundle, cli):
    result = cli("bench", bundle, *QUICK, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["batch"], report["not_run"]) == (0, 30, {})
    files = {"onnx": ["policy.onnx"], "tflite": ["policy.tflite"], "c": ["c/policy.c", "c/policy.h"]}
    assert [timing["target"] for timing in report["timings"]] == list(files)
    for timing in report["timings"]:
        assert timing["size_bytes"] == sum((bundle / name).stat().st_size for name in files[timing["target"]])
        assert 0 < timing["p50_us"] <= timing["p99_us"]
        assert min(timing["rows_per_second"], timing["load_ms"], timing["first_load_ms"]) > 0


def test_a_missing_engine_fails_only_where_it_was_asked_for(bundle, cli):
    without_compiler = os.environ | {"CC": "no-such-cc"}
    table = cli("bench", bundle, *QUICK, env=without_compiler)
    assert table.returncode == 0
    assert all(text in table.stdout for text in ("step p99", "rows/s at batch 30", "onnx", "tflite", "kB"))
    assert "Not run: c: Running the c target needs a C compiler" in table.stdout
    asked = cli("bench", bundle, *QUICK, "--target", "c", env=without_compiler)
    assert asked.returncode == 2 and "needs a C compiler" in asked.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "savedmodel"], "but not savedmodel"),
        (["--target", "coreml"], "Unknown target coreml"),
        (["--seconds", "nan"], "Pass a positive --seconds"),
        (["--batch", "1000000000"], "over 1 GiB"),
    ],
)
def test_refuses_bad_options(bundle, cli, arguments, message):
    result = cli("bench", bundle, *arguments)
    assert result.returncode == 2 and message in result.stderr


def test_refuses_a_damaged_file(bundle, cli, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / "c/policy.c").write_text("")
    result = cli("bench", copy)
    assert result.returncode == 2 and "does not match its sha256" in result.stderr
