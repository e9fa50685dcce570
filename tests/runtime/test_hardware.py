"""--threads and --provider, through each command that takes them."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import policyport
from policyport import InputError
from policyport.contract.manifest import Manifest
from policyport.runtime.hardware import Hardware
from policyport.runtime.runners import open_policy
from tests.conftest import release_folder
from tests.serving.servers import running
from tests.support import AVAILABLE, assert_same_action, manifest_of

OBS = np.float32([0.3, -0.2, 1.5])


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


@pytest.fixture(scope="module")
def bundle(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardware") / "policy"
    policyport.export(network, folder, obs_shape=(3,), to=[x for x in ("tflite", "c") if x in AVAILABLE])
    return folder


def command(*words, path=""):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])}
    words = [sys.executable, "-m", "policyport", *map(str, words), "--json"]
    done = subprocess.run(words, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("target", [x for x in ("onnx", "tflite", "c") if x in AVAILABLE])
def test_threads_act_like_the_original(target, network, bundle):
    action = policyport.load(bundle, target, threads=2).act(OBS)
    assert_same_action(action, network(torch.tensor(OBS)).detach().numpy())


@pytest.mark.slow
def test_webassemblys_threads_share_the_rows_of_a_batch(network, bundle, tmp_path):
    policyport.export(bundle, tmp_path, to=["wasm"])
    policy = policyport.load(tmp_path, "wasm", threads=3)
    for rows in (1, 2, 8):
        obs = np.random.default_rng(rows).standard_normal((rows, 3), np.float32)
        assert_same_action(policy.predict(obs)[0], network(torch.tensor(obs)).detach().numpy())


COUNT_THREADS = """
import os, sys, policyport

policies = []
for threads in (2, 5):
    policies.append(policyport.load(sys.argv[1], "savedmodel", threads=threads))
    print(len(os.listdir("/proc/self/task")))
del os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"]
policyport.load(sys.argv[1], "savedmodel", threads=2)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads as Linux lists them")
def test_each_savedmodel_has_its_own_threads_or_says_why_not(bundle, tmp_path):
    policyport.export(bundle, tmp_path, to=["savedmodel"])
    done = subprocess.run(
        [sys.executable, "-c", COUNT_THREADS, tmp_path], capture_output=True, text=True, check=False
    )
    before, after = map(int, done.stdout.split())
    assert after - before == 5
    assert "Set TF_OVERRIDE_GLOBAL_THREADPOOL=true before" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "from 1 to 256"),
        ({"threads": 1.5}, "from 1 to 256"),
        ({"provider": "tensorrt"}, "has no provider 'tensorrt', only .*CPU"),
        ({"provider": ""}, "has no provider ''"),
        ({"provider": "cpu", "target": "tflite"}, "for the target onnx, not tflite"),
    ],
)
def test_what_cannot_be_had_is_an_error(options, message, bundle):
    for use in (policyport.load, policyport.bench, lambda *a, **k: policyport.run(*a, "Pendulum-v1", **k)):
        with pytest.raises(InputError, match=message):
            use(bundle, **options)
    if "provider" in options:
        with pytest.raises(InputError, match=message):
            policyport.verify(bundle, **options)


@pytest.mark.skipif("c" not in AVAILABLE, reason="needs a C compiler")
def test_the_c_of_an_earlier_release_says_that_it_has_no_threads(bundle, tmp_path):
    source = shutil.copytree(bundle, tmp_path / "old") / "c/policy.c"
    source.write_text(source.read_text().replace("#define POLICY_MOST_THREADS", "// "))
    manifest = Manifest.from_json(manifest_of(bundle))
    assert open_policy("c", tmp_path / "old", manifest)({"obs": OBS[None]})["action"].shape == (1, 1)
    with pytest.raises(InputError, match="Export it again, or use one thread"):
        open_policy("c", tmp_path / "old", manifest, Hardware(threads=2))


def test_a_policy_says_what_its_provider_took(bundle):
    assert policyport.load(bundle).provider_share is None
    share = policyport.load(bundle / "policy.onnx", provider="CPUExecutionProvider").provider_share
    assert share.taken == share.nodes > 0


def test_a_server_takes_threads_and_a_provider(bundle, network):
    with running(bundle, "--threads", 2, "--provider", "cpu") as server:
        reply = server.request("POST", "/v1/models/policy:predict", {"instances": [OBS.tolist()]})[1]
    assert_same_action(np.float32(reply["predictions"][0]), network(torch.tensor(OBS)).detach().numpy())


@pytest.mark.slow
def test_openvinos_provider_is_verified_played_and_timed(bundle):
    path, on = release_folder("onnxruntime_openvino-1.24.1"), ("--provider", "openvino")
    for words in (("verify", bundle), ("run", bundle, "--env", "Pendulum-v1", "--episodes", 1)):
        (said,) = (x for x in command(*words, *on, path=path)["findings"] if x["code"] == "provider")
        assert "OpenVINOExecutionProvider took" in json.dumps(said)
    timed = command("bench", bundle, "--target", "onnx", "--seconds", 0.01, "--threads", 2, *on, path=path)
    assert timed["timings"][0]["provider_share"]["taken"] > 0
