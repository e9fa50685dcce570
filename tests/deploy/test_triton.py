"""config.pbtxt against tritonclient's schema and the ONNX file. Triton itself is not run."""

import json

import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from policyport import package
from tests.deploy.bundles import AWKWARD

pytestmark = pytest.mark.xdist_group("deploy")

ONNX_TYPES = {"TYPE_FP32": "FLOAT", "TYPE_INT32": "INT32", "TYPE_UINT8": "UINT8", "TYPE_BOOL": "BOOL"}


def read_config(model):
    return text_format.Parse((model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def configured(config, side):
    """The tensors that Triton would hand to the file, or take from it."""

    def tensor(entry, dims):
        return ONNX_TYPES[model_config_pb2.DataType.Name(entry.data_type)], [-1] * batched + list(dims)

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
    assert file.read_bytes() == (bundles(name) / "policy.onnx").read_bytes()
    assert (config.name, config.platform) == (name, "onnxruntime_onnx")
    assert config.WhichOneof("scheduling_choice") == scheduler
    graph = onnx.load(file).graph
    assert configured(config, "input") == in_file(graph.input)
    assert configured(config, "output") == in_file(graph.output)
    for state in config.sequence_batching.state:
        (initial,) = state.initial_state
        assert state.output_name == f"next_{state.input_name}"
        assert initial.name and initial.zero_data and initial.data_type == state.data_type
        assert list(initial.dims) == [abs(size) for size in state.dims]  # it has no open length


def test_the_command_adds_to_a_repository(cli, bundles, tmp_path):
    (tmp_path / "theirs").mkdir()
    result = cli("package", bundles("lstm"), "--for", "triton", "-o", tmp_path, "--name", "walker", "--json")
    assert json.loads(result.stdout)["folder"] == str(tmp_path / "walker")
    assert read_config(tmp_path / "walker").name == "walker"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["theirs", "walker"]
