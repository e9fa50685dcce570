"""Each malformed request gets a 4xx that names its cause, and an oversized one gets it early."""

import gzip
import json
import socket
from http.client import HTTPResponse

import numpy as np
import pytest

from tests.policies.bundles import AWKWARD, RENAMED, trace_of
from tests.serving.servers import HOST, eventually, infer_path, predict_path

pytestmark = pytest.mark.xdist_group("deploy")

LIMIT = 32 * 2**20
OBS = {"name": "obs", "datatype": "FP32", "shape": [1, 5], "data": [0.0] * 5}
EYE = RENAMED["obs_pair_1"]
NESTED = {"class": [1], EYE: [[[0] * 3] * 2], "inputs": [[0.0] * 3], "obs_leg_contact": [[True, False]]}
STATE = np.zeros((1, 2, 8)).tolist()


def v2(**changes):
    return {"inputs": [OBS | changes]}


V2 = {
    "unknown name": (v2(name="ob"), "no input 'ob'. Its inputs: obs, state_"),
    "name of another type": (v2(name=["obs"]), "no input ['obs']"),
    "no inputs": ({}, "lacks the input obs"),
    "inputs as an object": ({"inputs": {"obs": []}}, '"inputs" must be a list'),
    "twice": ({"inputs": [OBS, OBS]}, "obs is given twice"),
    "datatype": (v2(datatype="FP64"), "obs has the datatype 'FP64', expected FP32"),
    "shape": (v2(shape=[1, 4]), "obs has shape [1, 4], expected [batch, 5]"),
    "no batch axis": (v2(shape=[5]), "obs has shape [5], expected [batch, 5]"),
    "no rows": (v2(shape=[0, 5], data=[]), "obs has 0 rows"),
    "too many rows": (v2(shape=[10**12, 5]), "obs has 1,000,000,000,000 rows, and the limit is 1 to 4,096"),
    "short data": (v2(data=[0] * 4), "obs declares shape [1, 5], but its data has shape [4]"),
    "no data": (v2(data=None), 'obs needs either "data"'),
    "NaN": (v2(data=[float("nan")] * 5), "obs holds NaN"),
    "past float32": (v2(data=[1e39] * 5), "a number is too large for float32"),
    "past float64": (v2(data=[10**400] * 5), "obs holds a number too large"),
    "strings": (v2(data=["1"] * 5), "obs must hold float32 values of shape [batch, 5], but holds a string"),
    "null": (v2(data=[0, 0, None, 0, 0]), "but holds null"),
    "booleans": (v2(data=[True] * 5), "but holds true or false"),
    "ragged": (v2(data=[[0, 0], [0, 0, 0]]), "but holds lists of unequal length"),
    "unknown output": (v2() | {"outputs": [{"name": "act"}]}, "no output 'act'"),
    "shared memory": (v2(parameters={"shared_memory_region": "a"}), "obs asks for shared_memory_region"),
    "cut short": (b'{"inputs": [', "not valid JSON"),
    "empty": (b"", "not valid JSON"),
    "not UTF-8": (b'{"id": "\xff"}', "not valid JSON"),
    "half a character": (b'{"id": "\\ud800"}', "not valid JSON"),
    "a list": (b"[]", "must be a JSON object"),
    "deep nesting": (b'{"inputs":' + b"[" * 20_000, "recursion limit"),
    "too many values": (b'{"inputs":[' + b"0," * 200_000, "more values than the limit of 4,096 rows of obs"),
    "too many lists": (b'{"inputs":[' + b"[]," * 100_000, "more lists than the limit of 4,096 rows"),
}
TF = {
    "both forms": ("lstm", {"instances": [], "inputs": []}, 'either "instances" or "inputs"'),
    "signature": ("lstm", {"signature_name": "x", "inputs": []}, "no signature 'x'"),
    "no batch axis": ("lstm", {"instances": [0] * 5}, "obs has shape (5,), expected (rows, 5): the batch"),
    "no rows": ("lstm", {"instances": []}, "0 rows"),
    "too many rows": ("lstm", {"inputs": [[0] * 5] * 4097}, "obs has 4,097 rows"),
    "mixed instances": ("lstm", {"instances": [{"obs": [0] * 5}, {}]}, "0 and 1 differ in ['obs']"),
    "half the state": ("lstm", {"inputs": {"obs": [[0] * 5], "state_0": STATE}}, "state_1. Pass all of"),
    "rows differ": (
        "lstm",
        {"inputs": {"obs": [[0] * 5] * 2, "state_0": STATE, "state_1": STATE}},
        "state_0 has 1 rows, but obs has 2",
    ),
    "unnamed": (AWKWARD, {"inputs": [[0]]}, "has several inputs, so name them"),
    "past int32": (AWKWARD, {"inputs": NESTED | {"class": [2**31]}}, "class is int32"),
    "index that the engine refuses": (AWKWARD, {"inputs": NESTED | {"class": [99]}}, "class"),
    "scaled image": (AWKWARD, {"inputs": NESTED | {EYE: [[[0.5] * 3] * 2]}}, f"{EYE} is uint8"),
    "infinity that is not clamped": ("doubling", {"inputs": [[float("inf")]]}, "infinity"),
    "overflow inside": ("doubling", {"inputs": [[3e38]]}, "action would hold NaN or infinity"),
}


@pytest.mark.parametrize("case", V2)
def test_v2_refuses(server, case):
    body, message = V2[case]
    status, reply = server.request("POST", infer_path("lstm"), body)
    assert status == 400 and message in reply["error"]


@pytest.mark.parametrize("case", TF)
def test_tf_serving_refuses(server, case):
    name, body, message = TF[case]
    status, reply = server.request("POST", predict_path(name), body)
    assert status == 400 and message in reply["error"]


def test_refuses_a_mask_that_allows_nothing(server, bundles):
    name = "masked"
    trace = trace_of(bundles(name))
    inputs = {key: x[:1].tolist() for key, x in trace.items() if key.startswith("obs")}
    inputs["action_mask"] = np.zeros_like(trace["action_mask"][:1]).tolist()
    status, reply = server.request("POST", predict_path(name), {"inputs": inputs})
    assert status == 400 and "action_mask allows no legal action" in reply["error"]


@pytest.mark.parametrize(
    ("size", "tail", "header", "message"),
    [
        (20, np.full(5, np.nan, "<f4").tobytes(), "{}", "obs holds NaN"),
        (20, bytes(19), "{}", "obs of shape [1, 5] takes 20 bytes"),
        (16, bytes(16), "{}", "obs of shape [1, 5] takes 20 bytes"),
        (20, bytes(21), "{}", "1 bytes that belong to no input"),
        (20, bytes(20), "{}000", "inference-header-content-length is"),
        (20, bytes(20), "-{}", "must be a number of bytes"),
    ],
)
def test_refuses_broken_binary_tensors(server, size, tail, header, message):
    head = json.dumps(v2(data=None, parameters={"binary_data_size": size})).encode()
    headers = {"Inference-Header-Content-Length": header.format(len(head))}
    status, reply = server.request("POST", infer_path("lstm"), head + tail, headers)
    assert status == 400 and message in reply["error"]


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("POST", "/v2/models/absent/infer", 404),
        ("POST", "/v1/models/lstm/versions/2:predict", 404),
        ("GET", "/v1/models/absent", 404),
        ("GET", "/v3", 404),
        ("GET", "/v2/models/lstm/infer", 405),
    ],
)
def test_wrong_addresses_get_json_too(server, method, path, expected):
    status, reply = server.request(method, path)
    assert (status, list(reply)) == (expected, ["error"])


def answer_to_a_beginning(server, path, headers, beginning):
    """What the server says to a request whose body never ends."""
    with socket.create_connection((HOST, server.port), timeout=20) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode() + beginning)
        response = HTTPResponse(connection)
        response.begin()
        return response.status, json.loads(response.read())["error"]


def chunk(content):
    return b"%x\r\n%b\r\n" % (len(content), content)


@pytest.mark.parametrize(
    ("headers", "beginning", "status", "message"),
    [
        (f"Content-Length: {LIMIT + 1}", lambda: b"", 413, "over the limit of 33,554,432 bytes"),
        ("Transfer-Encoding: chunked", lambda: chunk(b" " * (LIMIT + 1)), 413, "over the limit"),
        (
            f"Content-Length: {LIMIT}\r\nContent-Encoding: gzip",
            lambda: gzip.compress(b" " * (LIMIT + 1), 1),
            413,
            "over the limit",
        ),
        ("Content-Length: 9\r\nContent-Encoding: br", lambda: b"", 415, "Use gzip or deflate"),
    ],
    ids=["declared", "streamed", "compressed", "encoding"],
)
def test_refuses_before_the_body_ends(server, headers, beginning, status, message):
    for path in (infer_path("lstm"), predict_path("lstm")):
        found, error = answer_to_a_beginning(server, path, headers, beginning())
        assert found == status and message in error


@pytest.mark.parametrize("depth", [3, 32, 33, 64, 65, 195, 201, 5000])
def test_data_of_any_depth_gets_a_400(server, depth):
    data = "[" * depth + "0" + "]" * depth
    bodies = {infer_path("lstm"): v2(data="DATA"), predict_path("lstm"): {"instances": "DATA"}}
    for path, body in bodies.items():
        assert server.request("POST", path, json.dumps(body).replace('"DATA"', data).encode())[0] == 400


def test_the_most_rows_may_be_indented_and_follow_a_byte_order_mark(server):
    row = {"obs": [-1.2345678901234567e-05] * 5, "state_0": STATE[0], "state_1": STATE[0]}
    body = json.dumps({"instances": [row] * 4096}, indent=8).encode("utf-8-sig")
    status, reply = server.request("POST", predict_path("lstm"), body)
    assert status == 200 and len(reply["predictions"]) == 4096


@pytest.mark.parametrize(
    ("body", "message"), [(b"{}", "not compressed as"), (gzip.compress(b"{}", mtime=0)[:-4], "cut short")]
)
def test_refuses_broken_compression(server, body, message):
    status, reply = server.request("POST", infer_path("lstm"), body, {"Content-Encoding": "gzip"})
    assert status == 400 and message in reply["error"]


def test_brackets_in_strings_and_tensors_are_not_nesting(server):
    head = json.dumps(v2(data=None, parameters={"binary_data_size": 400}, shape=[20, 5]) | {"id": '"[' * 99})
    headers = {"Inference-Header-Content-Length": len(head)}
    status, reply = server.request("POST", infer_path("lstm"), head.encode() + b"[[[=" * 100, headers)
    assert (status, reply["id"]) == (200, '"[' * 99)


def test_a_client_that_leaves_makes_no_noise(server):
    with socket.create_connection((HOST, server.port)) as connection:
        connection.sendall(b"POST /v2/models/mlp/infer HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
    eventually(lambda: server.total("policyport_requests_total", model="mlp", code="499"))
    assert not server.errors()
