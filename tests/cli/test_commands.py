"""The real command, in a new process."""

import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import STORED_BUNDLE, snapshot

EXAMPLE = Path(__file__).parents[2] / "examples" / "pendulum"


@pytest.fixture(scope="module")
def demo(cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "mon résultat"
    source = (f"{EXAMPLE}/policy.py:make_policy", "--weights", EXAMPLE / "policy.pth")
    result = cli("export", *source, "-o", out, "--env", "Pendulum-v1", "--to", "tflite", "--json")
    assert result.returncode == 0, result.stderr
    return out, result


class TestOnTheDemo:
    def test_export_prints_only_json_and_progress(self, demo):
        out, result = demo
        report = json.loads(result.stdout)
        assert report == json.loads((out / "report.json").read_text())
        assert report["mean_returns"]["original"] > -300
        assert report["mean_returns"] == pytest.approx(
            dict.fromkeys(("original", "onnx", "tflite"), report["mean_returns"]["original"]), rel=1e-3
        )
        assert all(line.endswith("...") for line in result.stderr.splitlines())

    def test_run_repeats_the_reported_returns(self, demo, cli):
        out, exported = demo
        result = cli("run", out, "--env", "Pendulum-v1", "--episodes", 3, "--target", "tflite", "--json")
        assert json.loads(result.stdout)["returns"] == json.loads(exported.stdout)["returns"]["tflite"]

    def test_run_refuses_another_environment(self, demo, cli):
        result = cli("run", demo[0], "--env", "CartPole-v1")
        assert (result.returncode, "but the policy takes Box" in result.stderr) == (2, True)

    def test_verify_passes_then_fails_on_another_trace(self, demo, cli, tmp_path):
        assert "Verified" in cli("verify", demo[0], "--env", "Pendulum-v1", "--episodes", 1).stdout
        trace = dict(np.load(demo[0] / "trace.npz"))
        trace["action"][7] += 0.01
        np.savez(tmp_path / "trace.npz", **trace)
        result = cli("verify", demo[0], "--trace", tmp_path / "trace.npz", "--json")
        assert (result.returncode, json.loads(result.stdout)["passed"]) == (1, False)
        assert "at step 7, action is" in result.stderr
        page = Path(result.stderr.split("The full report is in ")[1].strip())
        assert "step 7" in page.read_text()
        page.unlink()

    def test_inspect_shows_the_signature_and_what_is_built_in(self, demo, cli):
        shown = cli("inspect", demo[0]).stdout
        assert all(text in shown for text in ("obs", "[batch, 3]", "normalize", "rescale", "onnx, tflite"))


def test_verify_fails_on_a_changed_file(cli, tmp_path):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    (bundle / "policy.tflite").write_bytes(b"other")
    result = cli("verify", bundle)
    assert (result.returncode, "policy.tflite" in result.stderr, "sha256" in result.stderr) == (1, True, True)


def test_inspect_reads_a_zip_without_its_framework(cli, corpus):
    facts = json.loads(cli("inspect", corpus / "sb3-trpo-hopper-v3/model.zip", "--json").stdout)
    assert (facts["algorithm"], facts["action"]) == ("TRPO", "Box(-1, 1, (3,), float32)")
    assert facts["normaliser"].endswith("vecnormalize.pkl")


def _bomb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive,
        archive.open("data", "w") as file,
    ):
        for _ in range(300):
            file.write(bytes(2**20))


BAD_FILES = {
    "does not exist": lambda path: None,
    "is empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes((STORED_BUNDLE / "trace.npz").read_bytes()[:500]),
    "git lfs pull": lambda path: path.write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    ),
    "is not a checkpoint": lambda path: path.write_text("<html>Sign in</html>"),
    "only weights": lambda path: torch.save({"weight": torch.ones(2)}, path),
    "--trust": lambda path: path.write_bytes(pickle.dumps(print, protocol=2)),
    "over the limit": _bomb,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_message_and_the_old_bundle_stays(message, cli, tmp_path):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    BAD_FILES[message](tmp_path / "model.zip")
    result = cli("export", tmp_path / "model.zip", "-o", bundle)
    lines = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert (result.returncode, result.stdout, len(lines)) == (2, "", 1)
    assert message in lines[0]
    assert snapshot(bundle) == snapshot(STORED_BUNDLE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--obs-shape", "wide"], "is no shape"),
        (["--rename", "obs"], "lacks a new name"),
        (["--normalizer", "a.json", "--no-normalizer"], "contradict"),
        (["--head", "argmax"], "cannot change a bundle"),
        (["--colour"], "No such option"),
    ],
)
def test_wrong_usage(arguments, message, cli, tmp_path):
    result = cli("export", STORED_BUNDLE, "-o", tmp_path / "out", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True)


def test_a_missing_extra_gives_the_install_command(tmp_path):
    hidden = "import sys; sys.modules['ai_edge_litert'] = None; from policyport.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        hidden,
        "export",
        STORED_BUNDLE,
        "-o",
        tmp_path / "out",
        "--to",
        "tflite",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, 'pip install ".[tflite]"' in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_names_from_a_file_cannot_drive_the_terminal(cli, tmp_path):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    manifest = json.loads((bundle / "policy.json").read_text())
    manifest["source"]["algorithm"] = "[red]\x1b[2J"
    (bundle / "policy.json").write_text(json.dumps(manifest))
    assert r"[red]\x1b[2J" in cli("inspect", bundle).stdout
