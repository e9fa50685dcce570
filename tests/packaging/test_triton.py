"""config.pbtxt against tritonclient's schema and the ONNX file, and a real Triton if one is on the PATH."""

import json
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from google.protobuf import text_format
from gymnasium.spaces import Box, Dict, Discrete
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from policyport import export, package
from tests.packaging.games import OneStep
from tests.policies.bundles import AWKWARD, trace_of
from tests.serving.servers import HOST, Server, eventually, play_sequences, triton_step
from tests.support import assert_same_action, replay_in_onnxruntime

pytestmark = pytest.mark.xdist_group("deploy")

ONNX_TYPES = {"TYPE_FP32": "FLOAT", "TYPE_INT32": "INT32", "TYPE_UINT8": "UINT8", "TYPE_BOOL": "BOOL"}


def read_config(model):
    return text_format.Parse((model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def configured(config, side):
    """The tensors that Triton would hand to the file, or take from it."""

    def tensor(entry, dims):
        shape = [-1, *dims] if batched else list(dims)
        return ONNX_TYPES[model_config_pb2.DataType.Name(entry.data_type)], shape

    batched, states = config.max_batch_size > 0, config.sequence_batching.state
    assert all(entry.dims for entry in (*getattr(config, side), *states))
    return {
        **{
            x.name: tensor(x, x.reshape.shape if x.HasField("reshape") else x.dims)
            for x in getattr(config, side)
        },
        **{getattr(x, f"{side}_name"): tensor(x, x.dims) for x in states},
    }


def in_file(values):
    types = {x.name: x.type.tensor_type for x in values}
    return {
        name: (onnx.TensorProto.DataType.Name(x.elem_type), [d.dim_value or -1 for d in x.shape.dim])
        for name, x in types.items()
    }


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("lstm", "sequence_batching"),
        (AWKWARD, "dynamic_batching"),
        ("sampling", "dynamic_batching"),
        ("fixed-batch", "sequence_batching"),
        ("counting", "sequence_batching"),
        ("masked", "dynamic_batching"),
    ],
)
def test_config_describes_the_file(bundles, tmp_path, name, scheduler):
    package(bundles(name), "triton", tmp_path)
    config, file = read_config(tmp_path / name), tmp_path / name / "1" / "model.onnx"
    assert config.max_batch_size == 256
    assert (config.name, config.platform) == (name, "onnxruntime_onnx")
    assert config.WhichOneof("scheduling_choice") == scheduler
    graph = onnx.load(file).graph
    assert configured(config, "input") == in_file(graph.input)
    assert configured(config, "output") == in_file(graph.output)
    for state in config.sequence_batching.state:
        (initial,) = state.initial_state
        assert state.output_name == f"next_{state.input_name}"
        assert initial.name and initial.zero_data and initial.data_type == state.data_type
        assert initial.dims == state.dims


@pytest.mark.slow
def test_a_transformer_with_its_timestep_as_a_column_acts_as_before(bundles, tmp_path):
    file = package(bundles("transformer"), "triton", tmp_path).folder / "1" / "model.onnx"
    onnx.checker.check_model(file, full_check=True)
    assert in_file(onnx.load(file).graph.input)["state_timestep"] == ("FLOAT", [-1, 1])
    trace = trace_of(bundles("transformer"))
    assert_same_action(replay_in_onnxruntime(file, trace)["action"], trace["action"])


def test_rows_keep_their_own_scalar_state(bundles, tmp_path):
    file = package(bundles("counting"), "triton", tmp_path).folder / "1" / "model.onnx"
    feed = {"obs": np.ones((3, 2), "f4"), "state_h": np.array([[1], [2], [3]], "f4")}
    state, action = onnxruntime.InferenceSession(file).run(["next_state_h", "action"], feed)
    assert state.tolist() == [[2], [3], [4]] and action.tolist() == [[1, 1], [2, 2], [3, 3]]


def session_of(bundle, tmp_path):
    return onnxruntime.InferenceSession(
        package(bundle, "triton", tmp_path / "models").folder / "1/model.onnx"
    )


def test_a_bad_row_gets_a_status_and_no_action(bundles, tmp_path):
    trace = trace_of(bundles("masked"))
    obs, mask = trace["obs"][:5].copy(), trace["action_mask"][:5].copy()
    obs[1, 0], mask[3] = np.nan, False
    feed = {"obs": obs, "action_mask": mask}
    action, status = session_of(bundles("masked"), tmp_path).run(["action", "status"], feed)
    assert status.tolist() == [0, 1, 0, 3, 0]
    assert action.tolist() == np.where(status, -1, trace["action"][:5]).tolist()


def test_a_refused_row_keeps_its_state(bundles, tmp_path):
    obs = np.array([[1, 1], [np.nan, 1], [np.inf, 1], [3e38, 1]], "f4")
    feed = {"obs": obs, "state_h": np.full((4, 1), 2, "f4")}
    state, action, status = session_of(bundles("counting"), tmp_path).run(None, feed)
    assert status.tolist() == [0, 1, 4, 4] and state.ravel().tolist() == [3, 2, 2, 2]
    assert action[0].tolist() == [2, 2] and np.isnan(action[1:]).all()


class Lidar(torch.nn.Module):
    """Clamps its range, but not its speed, and looks up an id that no space bounds."""

    def __init__(self):
        super().__init__()
        self.table, self.net = torch.nn.Embedding(3, 1), torch.nn.Linear(4, 3)

    def forward(self, obs):
        looked_up = self.table(obs["gear"]) + self.table(obs["id"][:, 0])
        parts = [looked_up, obs["range"].clamp(max=5), obs["speed"], obs["speed"] - obs["speed"] / 2]
        return self.net(torch.cat(parts, 1)).argmax(1)


class Track(OneStep):
    observation_space = Dict(
        gear=Discrete(3), id=Box(0, 2, (1,), np.int32), range=Box(0, np.inf, (1,)), speed=Box(0, np.inf, (1,))
    )
    action_space = Discrete(3)


def test_a_wild_index_or_infinity_fails_no_other_row(tmp_path):
    torch.manual_seed(0)
    policy = Lidar()
    export(policy, tmp_path / "lidar", env=Track, episodes=1, opset=13)
    feed = {
        "gear": np.array([1, 1, 3, 1, 1, 1], "i4"),
        "id": np.array([[2], [2], [2], [99], [2], [2]], "i4"),
        "range": np.array([[1], [np.inf], [1], [1], [-np.inf], [1]], "f4"),
        "speed": np.array([[1], [1], [1], [1], [1], [np.inf]], "f4"),
    }
    action, status = session_of(tmp_path / "lidar", tmp_path).run(
        None, {f"obs_{k}": x for k, x in feed.items()}
    )
    assert status.tolist() == [0, 0, 2, 2, 2, 4]
    assert action.tolist() == [
        *policy({k: torch.tensor(x[:2]) for k, x in feed.items()}).tolist(),
        -1,
        -1,
        -1,
        -1,
    ]
    assert onnx.load(tmp_path / "models/lidar/1/model.onnx").opset_import[0].version == 13


def test_the_notes_say_what_triton_leaves_to_clients(bundles, tmp_path):
    lstm = " ".join(package(bundles("lstm"), "triton", tmp_path).notes)
    assert "The output status is 0" in lstm and "one row" in lstm and "5 minutes" in lstm
    assert "--name" in package(bundles(AWKWARD), "triton", tmp_path).notes[-1] and "--name" not in lstm
    config = read_config(tmp_path / "lstm")
    places = config.instance_group[0].count * config.sequence_batching.oldest.max_candidate_sequences
    assert f"one of {places:,} places" in lstm


def test_the_command_adds_to_a_repository(cli, bundles, tmp_path):
    (tmp_path / "theirs").mkdir()
    result = cli("package", bundles("lstm"), "--for", "triton", "-o", tmp_path, "--name", "walker", "--json")
    assert json.loads(result.stdout)["folder"] == str(tmp_path / "walker")
    assert read_config(tmp_path / "walker").name == "walker"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["theirs", "walker"]


IN_TRITON = ["transformer", "counting", "lstm", "fixed-batch", "masked", "sampling"]


@pytest.fixture(scope="module")
def real_triton(bundles, tmp_path_factory):
    if not shutil.which("tritonserver"):
        pytest.skip("needs tritonserver, with its ONNX Runtime backend, on the PATH")
    repository = tmp_path_factory.mktemp("models")
    for name in IN_TRITON:
        package(bundles(name), "triton", repository)
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    only_http = [f"--http-address={HOST}", f"--http-port={port}", "--allow-grpc=0", "--allow-metrics=0"]
    command = ["tritonserver", f"--model-repository={repository}", *only_http]
    with tempfile.TemporaryFile("a+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        server = Server(process, port, log)

        def is_ready():
            assert process.poll() is None, server.errors()
            with suppress(OSError):
                return server.request("GET", "/v2/health/ready")[0] == 200

        try:
            eventually(is_ready)
            yield server
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_TRITON)
def test_triton_plays_whole_episodes(real_triton, bundles, name):
    play_sequences(real_triton, bundles(name))


@pytest.mark.slow
def test_triton_batches_a_transformers_episodes(real_triton, bundles):
    play_sequences(real_triton, bundles("transformer"), players=16)
    with real_triton.triton() as v2:
        (statistics,) = v2.get_inference_statistics("transformer")["model_stats"]
    assert max(batch["batch_size"] for batch in statistics["batch_stats"]) > 1


@pytest.mark.slow
def test_triton_has_the_limits_that_the_notes_state(real_triton):
    def start(sequence_id, obs=((1, 1),), **more):
        feed = {"obs": np.array(obs, "f4")}
        return triton_step(v2, "counting", feed, sequence_id=sequence_id, sequence_start=True, **more)

    with real_triton.triton() as v2:
        assert start(1, [[np.nan, 1]], sequence_end=True)["status"].ravel().tolist() == [1]
        with pytest.raises(InferenceServerException, match="batch-size 1"):
            start(1, [[1, 1]] * 2)
        for sequence_id in range(1, 2049):
            start(sequence_id)
        with pytest.raises(InferenceServerException, match="timeout"):
            start(2049, timeout=500_000)
