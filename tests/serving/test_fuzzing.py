"""Whatever the body, the answer is a sound action or a 4xx that explains itself."""

import copy
import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.policies.bundles import AWKWARD, trace_of
from tests.serving.servers import infer_path, predict_path
from tests.support import manifest_of

pytestmark = pytest.mark.xdist_group("deploy")

NAMES = ["lstm", AWKWARD, "sampling", "masked"]
DATATYPES = {"float32": "FP32", "int32": "INT32", "uint8": "UINT8", "bool": "BOOL"}
KEYS = """inputs instances outputs name shape datatype data parameters id binary_data binary_data_size
    binary_data_output signature_name obs action state_0 b64""".split()  # noqa: SIM905
WORDS = st.sampled_from([*KEYS, *DATATYPES.values(), "\ud800", "[" * 40]) | st.text(max_size=5)
NUMBERS = st.sampled_from([-1, 0, 1, 256, 2**31, 2**64, 10**400, 3e38, 0.5]) | st.integers() | st.floats()
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def sound_requests(bundles):
    """Each is a path, a JSON document and the bytes after it."""
    requests = []
    for name in NAMES:
        trace, signature = trace_of(bundles(name)), manifest_of(bundles(name))["signature"]
        arrays = {
            x["name"]: trace[x["name"]][:2] if x["name"] in trace else np.zeros((2, *x["shape"]), x["dtype"])
            for x in signature["inputs"]
        }
        heads = [
            {"name": k, "datatype": DATATYPES[x.dtype.name], "shape": [*x.shape]} for k, x in arrays.items()
        ]
        pairs = list(zip(heads, arrays.values(), strict=True))
        common = {"id": "a", "parameters": {}, "outputs": [{"name": signature["outputs"][-1]["name"]}]}
        as_json = [head | {"data": x.ravel().tolist()} for head, x in pairs]
        as_bytes = [head | {"parameters": {"binary_data_size": x.nbytes}} for head, x in pairs]
        rows = [{key: x[row].tolist() for key, x in arrays.items()} for row in (0, 1)]
        requests += [
            (infer_path(name), common | {"inputs": as_json}, b""),
            (infer_path(name), common | {"inputs": as_bytes}, b"".join(x.tobytes() for _, x in pairs)),
            (predict_path(name), {"instances": rows, "signature_name": ""}, b""),
            (predict_path(name), {"inputs": {key: x.tolist() for key, x in arrays.items()}}, b""),
        ]
    return requests


def mutate(data, node):
    """Replace, remove or add one value somewhere in a document."""
    keys = list(node) if isinstance(node, dict) else list(range(len(node)))
    key = data.draw(st.sampled_from(keys)) if keys else None
    if key is not None and isinstance(node[key], (dict, list)) and data.draw(st.integers(0, 4)):
        mutate(data, node[key])
    elif key is not None and (change := data.draw(st.sampled_from(["replace", "remove", None]))):
        node.pop(key) if change == "remove" else node.__setitem__(key, data.draw(JSON))
    elif isinstance(node, dict):
        node[data.draw(WORDS)] = data.draw(JSON)
    else:
        node.append(data.draw(JSON))


def damage(data, content):
    start = data.draw(st.integers(0, len(content)))
    return (
        content[:start] + data.draw(st.binary(max_size=4)) + content[start + data.draw(st.integers(0, 4)) :]
    )


def send(server, path, head, tail, damaged=None, compress=False):
    headers = {"Inference-Header-Content-Length": len(head)} if tail else {}
    body = gzip.compress(head + tail, mtime=0) if compress else head + tail
    headers |= {"Content-Encoding": "gzip"} if compress else {}
    status, reply = server.request("POST", path, damaged(body) if damaged else body, headers)
    if status != 200:
        assert status == 400 and list(reply) == ["error"] and 10 < len(reply["error"]) < 1000
    elif isinstance(reply, dict):
        assert "null" not in json.dumps({**reply, "id": ""})  # which is how NaN would be written
    return status


def test_the_starting_points_are_sound(server, sound_requests):
    for path, document, tail in sound_requests:
        assert send(server, path, json.dumps(document).encode(), tail, compress=True) == 200


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_changed_documents(server, sound_requests, data):
    path, document, tail = copy.deepcopy(sound_requests[data.draw(st.integers(0, len(sound_requests) - 1))])
    for _ in range(data.draw(st.integers(1, 2))):
        mutate(data, document)
    send(server, path, json.dumps(document).encode(), tail)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.data(), st.booleans())
def test_damaged_bytes(server, sound_requests, data, compress):
    path, document, tail = sound_requests[data.draw(st.integers(0, len(sound_requests) - 1))]
    send(server, path, json.dumps(document).encode(), tail, lambda body: damage(data, body), compress)
