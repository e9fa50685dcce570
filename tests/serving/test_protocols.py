"""Both protocols, through tritonclient and plain HTTP, against what the originals did."""

import gzip
import json
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from tests.policies.bundles import AWKWARD, PLAYED, trace_of
from tests.serving.servers import (
    HOST,
    PROTOCOLS,
    client,
    infer_path,
    play,
    play_sequences,
    predict_path,
    running,
)
from tests.support import AVAILABLE, assert_same_action, manifest_of

pytestmark = pytest.mark.xdist_group("deploy")

PLATFORMS = {"onnx_onnxv1", "tensorflow_savedmodel"}  # of those that the Open Inference Protocol allows


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", PLAYED)
def test_plays_whole_episodes(server, bundles, name, protocol):
    bundle = bundles(name)
    with client(server, name, protocol) as act:
        play(act, bundle)


@pytest.mark.parametrize("target", [target for target in AVAILABLE if target != "onnx"])
def test_serves_every_target(bundles, target):
    with running(bundles("lstm"), bundles(AWKWARD), "--target", target) as server:
        for name, protocol in (("lstm", "v2-binary"), (AWKWARD, "tf-instances")):
            with client(server, name, protocol) as act:
                play(act, bundles(name))
        play_sequences(server, bundles("lstm"))
        assert server.total("policyport_model_info", target=target) == 2
        assert server.request("GET", "/v2/models/lstm")[1]["platform"] in PLATFORMS


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_takes_the_largest_batch(server, bundles, protocol):
    trace = trace_of(bundles("mlp"))
    steps = np.arange(4096) % len(trace["obs"])
    with client(server, "mlp", protocol) as act:
        assert_same_action(act({"obs": trace["obs"][steps]})["action"], trace["action"][steps])


@pytest.mark.parametrize("number", [1, 2], ids=["passing the state", "with a sequence_id"])
def test_the_manuals_client_plays_an_episode(server, bundles, number):
    trace = trace_of(bundles("lstm"))

    class Recorded:
        steps = 0

        def reset(self):
            return trace["obs"][0], {}

        def step(self, action):
            assert_same_action(action, trace["action"][self.steps])
            self.steps += 1
            return trace["obs"][self.steps], 0.0, False, self.steps == 20, {}

    page, env = (Path(__file__).parents[2] / "docs/serving.md").read_text(), Recorded()
    snippet = page.split("```python\n")[number].split("```")[0]
    exec(snippet.replace("localhost:8000", f"{HOST}:{server.port}").replace("walker", "lstm"), {"env": env})
    assert env.steps == 20


def test_draws_the_noise_that_is_left_out(server):
    import torch

    from tests.policies.modules import Sampling

    obs = np.tile(np.linspace(-1, 1, 6, dtype="f4"), (4000, 1))
    with client(server, "sampling", "v2-binary") as act:
        first, second = act({"obs": obs}), act({"obs": obs})
    out = 3 * Sampling().net(torch.tensor(obs[0])).detach()
    shares = np.bincount(first["action_gear"], minlength=3) / len(obs)
    np.testing.assert_allclose(shares, out[:3].softmax(0), atol=0.05)
    np.testing.assert_allclose(np.arctanh(first["action_torque"][:, 0]).std(), 0.3, atol=0.03)
    assert not np.array_equal(first["action_torque"], second["action_torque"])


def test_health_and_metadata_in_tritonclient(server, bundles):
    with server.triton() as v2:
        assert v2.is_server_live() and v2.is_server_ready()
        assert v2.is_model_ready(AWKWARD) and v2.is_model_ready("lstm", "1")
        assert not v2.is_model_ready("absent") and not v2.is_model_ready("lstm", "2")
        assert v2.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = v2.get_model_metadata(AWKWARD, "1")
        with pytest.raises(InferenceServerException, match="no model 'absent'"):
            v2.get_model_metadata("absent")
    assert (metadata["name"], metadata["versions"]) == (AWKWARD, ["1"])
    for side, specs in manifest_of(bundles(AWKWARD))["signature"].items():
        assert [(x["name"], x["shape"]) for x in metadata[side]] == [
            (spec["name"], [-1, *spec["shape"]]) for spec in specs
        ]
    assert [x["datatype"] for x in metadata["inputs"]] == ["INT32", "UINT8", "FP32", "BOOL"]


def test_server_metadata_needs_no_redirect(server):
    status, reply = server.request("GET", "/v2/")
    assert (status, reply["name"]) == (200, "policyport") and server.request("GET", "/v2") == (200, reply)


@pytest.mark.parametrize("data", [[2, 3], [[2], [3]]], ids=["flat", "nested"])
def test_a_scalar_may_come_as_a_column(server, data):
    inputs = [
        {"name": "obs", "shape": [2, 2], "datatype": "FP32", "data": [1, 2, 3, 4]},
        {"name": "state_h", "shape": [2, 1], "datatype": "FP32", "data": data},
    ]
    _, reply = server.request("POST", infer_path("counting"), {"inputs": inputs})
    assert [(x["shape"], x["data"]) for x in reply["outputs"]] == [([2], [3, 4]), ([2, 2], [2, 4, 9, 12])]
    inputs[1] |= {"shape": [1, 2], "data": [2, 3]}
    status, reply = server.request("POST", infer_path("counting"), {"inputs": inputs})
    assert status == 400 and "has shape [1, 2], expected [batch]" in reply["error"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_options(server, bundles, compression):
    trace = trace_of(bundles("lstm"))
    obs = triton.InferInput("obs", [1, 5], "FP32").set_data_from_numpy(trace["obs"][:1])
    with server.triton() as v2:
        everything = v2.infer("lstm", [obs], "1", request_id="r7", request_compression_algorithm=compression)
        chosen = v2.infer("lstm", [obs], outputs=[triton.InferRequestedOutput("action", binary_data=False)])
    assert everything.get_response()["id"] == "r7"
    assert all("data" not in output for output in everything.get_response()["outputs"])
    assert [output["name"] for output in chosen.get_response()["outputs"]] == ["action"]
    for result in (everything, chosen):
        assert_same_action(result.as_numpy("action"), trace["action"][:1])


def test_v2_takes_nested_data(server, bundles):
    trace = trace_of(bundles("mlp"))
    entry = {"name": "obs", "shape": [2, 17], "datatype": "FP32", "data": trace["obs"][:2].tolist()}
    status, reply = server.request("POST", infer_path("mlp"), {"inputs": [entry]})
    assert (status, reply["model_name"], reply["outputs"][0]["shape"]) == (200, "mlp", [2, 6])
    assert_same_action(np.array(reply["outputs"][0]["data"]), trace["action"][:2].ravel())


@pytest.mark.parametrize(("given", "returned"), [("instances", "predictions"), ("inputs", "outputs")])
def test_tf_serving_leaves_out_a_lone_name(server, bundles, given, returned):
    trace = trace_of(bundles("mlp"))
    body = json.dumps({"signature_name": "serving_default", given: trace["obs"][:3].tolist()}).encode()
    for content, headers in (
        (body, {}),
        (b"\xef\xbb\xbf" + body, {}),
        (gzip.compress(body), {"Content-Encoding": "gzip"}),
        (iter([body[:9], body[9:]]), {}),
    ):
        status, reply = server.request("POST", "/v1/models/mlp/versions/1:predict", content, headers)
        assert (status, list(reply)) == (200, [returned])
        assert_same_action(np.array(reply[returned]), trace["action"][:3])


def test_tf_serving_status_and_metadata_fit_its_schemas(server, bundles, tf_serving_schemas):
    replies = [server.request("GET", f"/v1/models/{quote(AWKWARD)}{end}")[1] for end in ("", "/metadata")]
    read = tf_serving_schemas("rest", json.dumps(replies))
    signature = manifest_of(bundles(AWKWARD))["signature"]
    assert (read["name"], read["states"]) == (AWKWARD, {"1": "AVAILABLE"})
    for side, specs in signature.items():
        assert read[side] == {spec["name"]: [spec["dtype"], [-1, *spec["shape"]]] for spec in specs}


def test_metrics_count_requests_by_status(server):
    def counts():
        return [
            server.total("policyport_requests_total", model=AWKWARD, protocol="tf-serving", code="400")
        ] + [
            server.total(f"policyport_{name}", model="mlp", protocol="tf-serving")
            for name in ("requests_total", "request_duration_seconds_count")
        ]

    before = counts()
    for name in (AWKWARD, "mlp", "mlp", "absent"):
        server.request("POST", predict_path(name), {"instances": [[0] * 17]})
    assert np.subtract(counts(), before).tolist() == [1, 2, 2]
    assert not server.samples("policyport_requests_total", model="absent")
