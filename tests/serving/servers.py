"""Starting the real command on a free loopback port, and talking to it as outside clients do."""

import http.client
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO
from urllib.parse import quote

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from tritonclient import http as triton
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from tests.policies.bundles import trace_of
from tests.support import assert_same_action, manifest_of

HOST = "127.0.0.1"
PROTOCOLS = ["v2-json", "v2-binary", "tf-instances", "tf-inputs"]


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: IO[str]

    def connect(self):
        return closing(http.client.HTTPConnection(HOST, self.port, timeout=60))

    def triton(self):
        return closing(triton.InferenceServerClient(f"{HOST}:{self.port}"))

    def request(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            return exchange(connection, method, path, body, headers)

    def errors(self):
        self.log.seek(0)
        return self.log.read()

    def samples(self, name, **labels):
        """The values of a metric, as Prometheus's own parser reads them."""
        families = text_string_to_metric_families(self.request("GET", "/metrics")[1].decode())
        found = (sample for family in families for sample in family.samples if sample.name == name)
        return [sample for sample in found if labels.items() <= sample.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))


@contextmanager
def running(*arguments, port=0):
    command = [sys.executable, "-m", "policyport", "serve", *map(str, arguments), "--port", str(port)]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            server, line = Server(process, 0, log), process.stdout.readline()
            assert f" at http://{HOST}:" in line, server.errors()
            server.port = int(line.rpartition(":")[2])
            yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def exchange(connection, method, path, body=None, headers=None):
    """The status, and the reply: parsed if it is JSON."""
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    response = connection.getresponse()
    content = response.read()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(content) if is_json else content


def infer_path(name):
    return f"/v2/models/{quote(name)}/infer"


def predict_path(name):
    return f"/v1/models/{quote(name)}:predict"


@contextmanager
def client(server, name, protocol):
    """A function from named arrays to named arrays, which knows of the model only what its metadata says."""
    with server.triton() as v2, server.connect() as connection:
        metadata = v2.get_model_metadata(name)
        types = {x["name"]: x["datatype"] for x in metadata["inputs"] + metadata["outputs"]}
        names = [x["name"] for x in metadata["outputs"]]

        def typed(name, value):
            return np.asarray(value, triton_to_np_dtype(types[name]))

        def infer(feed):
            binary = protocol == "v2-binary"
            inputs = [
                triton.InferInput(key, list(x.shape), types[key]).set_data_from_numpy(typed(key, x), binary)
                for key, x in feed.items()
            ]
            result = v2.infer(name, inputs, outputs=[triton.InferRequestedOutput(x, binary) for x in names])
            return {key: result.as_numpy(key) for key in names}

        def predict(feed):
            columns = {key: typed(key, x).tolist() for key, x in feed.items()}
            rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            body = {"instances": rows} if protocol == "tf-instances" else {"inputs": columns}
            status, reply = exchange(connection, "POST", predict_path(name), body)
            assert status == 200, reply
            result = reply["predictions" if protocol == "tf-instances" else "outputs"]
            if len(names) == 1:
                return {names[0]: typed(names[0], result)}
            by_row = protocol == "tf-instances"
            return {key: typed(key, [row[key] for row in result] if by_row else result[key]) for key in names}

        yield infer if protocol.startswith("v2") else predict


def play(act, bundle, episodes=2):
    """Replay whole episodes, passing the state back and leaving it out at each start."""
    trace, signature = trace_of(bundle, episodes), manifest_of(bundle)["signature"]
    inputs = [spec["name"] for spec in signature["inputs"] if spec["role"] != "state"]
    actions = [spec["name"] for spec in signature["outputs"] if spec["role"] == "action"]
    state = {}
    for step, starts in enumerate(trace["episode_start"]):
        outputs = act({name: trace[name][step : step + 1] for name in inputs} | ({} if starts else state))
        state = {name[5:]: value for name, value in outputs.items() if name.startswith("next_state_")}
        for name in actions:
            assert_same_action(outputs[name][0], trace[name][step])


def triton_step(v2, name, feed, **sequence):
    """One request as a client of Triton makes it, in which a scalar has the shape [batch, 1]."""
    inputs = []
    for key, x in feed.items():
        x = x[:, None] if x.ndim == 1 else x
        inputs.append(
            triton.InferInput(key, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        )
    result = v2.infer(name, inputs, **sequence)
    return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}


def play_sequences(server, bundle, players=3):
    """Replay whole episodes in several clients at once. Each begins with another, and sees no state."""
    trace, signature = trace_of(bundle, players), manifest_of(bundle)["signature"]
    inputs = {spec["name"]: spec["dtype"] for spec in signature["inputs"] if spec["role"] != "state"}
    actions = [spec["name"] for spec in signature["outputs"] if spec["role"] == "action"]
    starts = trace["episode_start"].astype(bool)

    def play_from(player):
        firsts = np.flatnonzero(starts)
        with server.triton() as v2:
            for step in np.roll(np.arange(len(starts)), -firsts[player % len(firsts)]):
                outputs = triton_step(
                    v2,
                    bundle.name,
                    {name: trace[name][[step]].astype(dtype) for name, dtype in inputs.items()},
                    sequence_id=player + 1,
                    sequence_start=bool(starts[step]),
                    sequence_end=bool(starts[(step + 1) % len(starts)]),
                )
                assert not [name for name in outputs if name.startswith("next_state_")]
                for name in actions:
                    expected = trace[name][step]
                    assert_same_action(outputs[name].reshape(expected.shape), expected)

    with ThreadPoolExecutor(players) as pool:
        list(pool.map(play_from, range(players)))


def reload_under_a_carried_state(server, folder, counting_tens):
    """Replace the policy "counting" in `folder`, between two steps of a client that carries its state."""

    def step(**state):
        status, reply = server.request(
            "POST", predict_path(folder.name), {"inputs": {"obs": [[1, 1]], **state}}
        )
        return reply["outputs"]["next_state_h"] if status == 200 else (status, reply["error"])

    old = step(state_h=step())
    assert old == [2]
    shutil.copytree(counting_tens, folder, dirs_exist_ok=True)
    eventually(lambda: [step() for _ in range(8)] == [[10]] * 8)
    for status, error in (step(state_h=old) for _ in range(8)):
        assert status == 400 and "memory of another policy" in error
    assert [step(state_h=[0]), step(state_h=[10]), step(state_h=[0.5])] == [[10], [20], [10.5]]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


@contextmanager
def load(server, path, body, connections=3, most=20_000):
    """Requests in the background while the block runs. Gives the list that collects what comes back."""
    replies, stop = [], threading.Event()

    def work():
        with server.connect() as connection:
            while len(replies) < most and not stop.wait(0.01):
                try:
                    replies.append(exchange(connection, "POST", path, body))
                except (OSError, http.client.HTTPException) as error:
                    replies.append((None, error))
                    connection.close()

    workers = [threading.Thread(target=work) for _ in range(connections)]
    for worker in workers:
        worker.start()
    try:
        eventually(lambda: len(replies) >= 10)
        yield replies
    finally:
        stop.set()
        for worker in workers:
            worker.join()
