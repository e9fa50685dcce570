"""The files for Godot and Unity, driven as those engines' sources do. tests/consumers runs Godot itself."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import policyport
from policyport import InputError, VerificationError, package
from policyport.packaging.games import wrapping
from tests.packaging.games import AGREED, GODOT_CASES, assert_close, finder, for_godot, joined, names
from tests.policies.bundles import AWKWARD, trace_of
from tests.support import manifest_of

pytestmark = pytest.mark.xdist_group("deploy")

# The ops that a file may hold. Each is in the table of Sentis 2.1's manual, or in its importer.
SENTIS_OPS = """
    Abs Add And ArgMax AveragePool Cast Concat Constant Conv Cos Div Elu Equal Exp Expand Floor Gather
    Identity LeakyRelu Less LessOrEqual Log MatMul Max MaxPool Min Mul Neg Not Or Pad Pow RandomNormalLike
    RandomUniformLike Range ReduceMax ReduceSum Relu Reshape Round Shape Sigmoid Sin Slice Softmax Sqrt
    Squeeze Sub Tanh Transpose Where
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def bundle(bundles, tmp_path_factory):
    return finder(bundles, tmp_path_factory.mktemp("games"))


@pytest.fixture
def play_in_godot(side_python, tmp_path):
    """Packages a bundle and plays its trace, with the action space that the README gives."""

    def play(bundle):
        written, observations, function = for_godot(bundle, tmp_path / "out")
        source = function.partition("return ")[2]
        np.save(tmp_path / "obs.npy", observations)
        command = [side_python("onnxruntime-1.15"), "-I", Path(__file__).with_name("godot_plug_in.py")]
        arguments = [
            tmp_path / f"out/{bundle.name}.onnx",
            tmp_path / "obs.npy",
            re.sub(r",\s*}", "}", source),
        ]
        steps = json.loads(subprocess.check_output([*command, *arguments]))

        def gathered(field):
            return np.array([[x for head in step.values() for x in head.get(field, [])] for step in steps])

        return trace_of(bundle), gathered("value"), gathered("odds"), " ".join(written.notes)

    return play


@pytest.mark.parametrize(("name", "times", "plus", "note"), GODOT_CASES)
def test_godot_takes_the_originals_actions(bundle, play_in_godot, name, times, plus, note):
    trace, actions, odds, notes = play_in_godot(bundle(name))
    assert_close(actions * times + plus, joined(trace, names(bundle(name), "action")))
    assert re.search(note, notes)
    if name == "logits":
        assert_close(odds, np.exp(trace["logits"]))
    else:
        assert np.isin(odds, [0, 1]).all()


class MlAgents:
    """Loads a file with the checks of ML-Agents' loader, and with uint8 held as int32, as Sentis holds it."""

    def __init__(self, file):
        model = onnx.load(file)
        onnx.checker.check_model(model, full_check=True)
        assert [(x.domain, x.version) for x in model.opset_import] == [("", 15)]
        assert {node.op_type for node in model.graph.node} <= set(SENTIS_OPS)
        for cast in (node.attribute[0] for node in model.graph.node if node.op_type == "Cast"):
            assert cast.i != onnx.TensorProto.BOOL  # Sentis would truncate
            cast.i = onnx.TensorProto.INT32 if cast.i == onnx.TensorProto.UINT8 else cast.i
        del model.graph.value_info[:]
        self.session = onnxruntime.InferenceSession(model.SerializeToString())
        assert {x.type for x in self.session.get_inputs()} == {"tensor(float)"}
        self.shapes = {x.name: x.shape[1:] for x in self.session.get_inputs()}
        self.first = self.run({name: np.zeros([1, *shape]) for name, shape in self.shapes.items()})
        self.constants = {name: x for name, x in self.first.items() if not name.endswith(("actions", "out"))}
        assert {x.dtype.name for x in self.constants.values()} == {"float32"}
        assert self.constants["version_number"].tolist() == [3]
        self.memory_size = int(self.constants["memory_size"][0])

    def run(self, feed):
        outputs = self.session.run(None, {name: x.astype("f4") for name, x in feed.items()})
        return dict(zip((x.name for x in self.session.get_outputs()), outputs, strict=True))

    def play(self, readings, starts, output):
        """Each episode is one agent, and those that still play decide in one batch."""
        episodes = np.split(np.arange(len(starts)), np.flatnonzero(starts)[1:])
        memories, actions = np.zeros((len(episodes), 1, self.memory_size)), {}
        for time in range(max(map(len, episodes))):
            agents = [agent for agent, episode in enumerate(episodes) if time < len(episode)]
            steps = [episodes[agent][time] for agent in agents]
            feed = {name: x[steps].reshape(-1, *self.shapes[name]) for name, x in readings.items()}
            outputs = self.run(feed | ({"recurrent_in": memories[agents]} if self.memory_size else {}))
            if self.memory_size:
                assert outputs["recurrent_out"].shape == memories[agents].shape
                memories[agents] = outputs["recurrent_out"]
            assert outputs[output].ndim == 2
            assert outputs[output].dtype == ("int32" if "discrete" in output else "float32")
            actions |= zip(steps, outputs[output], strict=True)
        return np.array([actions[step] for step in range(len(starts))])


def in_unity(bundle, tmp_path):
    package(bundle, "unity", tmp_path / "out", name="Agent 1.0", settings=AGREED["unity"])
    return MlAgents(tmp_path / "out/Agent 1.0.onnx")


@pytest.mark.parametrize("name", ["lstm", "gru", "fixed-batch", "counting", "wrapping", "pendulum"])
def test_unity_takes_the_originals_continuous_actions(bundle, tmp_path, name):
    unity, trace = in_unity(bundle(name), tmp_path), trace_of(bundle(name), episodes=3)
    readings = {f"obs_{i}": trace[x] for i, x in enumerate(names(bundle(name), "observation"))}
    expected = joined(trace, names(bundle(name), "action"))
    assert unity.constants["continuous_action_output_shape"].tolist() == [expected.shape[1]]
    for output in ("continuous_actions", "deterministic_continuous_actions"):
        assert_close(unity.play(readings, trace["episode_start"], output), expected)


@pytest.mark.parametrize(
    ("name", "obs", "mask", "start"),
    [
        ("q-learning", "obs", None, 0),
        ("shifted", "obs", None, -1),
        ("masked", "obs", "action_mask", 0),
        ("mask-in-obs", "obs_obs", "obs_mask", 0),
    ],
)
def test_unity_takes_the_originals_choices(bundle, tmp_path, name, obs, mask, start):
    unity, trace = in_unity(bundle(name), tmp_path), trace_of(bundle(name))
    count = manifest_of(bundle(name))["action_space"]["n"]
    assert unity.constants["discrete_action_output_shape"].tolist() == [[count]]
    readings = {
        "obs_0": trace[obs],
        "action_masks": trace[mask] if mask else np.ones((len(trace[obs]), count)),
    }
    for output in ("discrete_actions", "deterministic_discrete_actions"):
        choices = unity.play(readings, trace["episode_start"], output)
        np.testing.assert_array_equal(choices[:, 0] + start, trace["action"])


def test_unity_gives_a_camera_channels_first_and_from_0_to_1(bundle, tmp_path):
    unity, trace = in_unity(bundle("hybrid"), tmp_path), trace_of(bundle("hybrid"))
    assert unity.shapes == {"obs_0": [3, 8, 6], "obs_1": [1], "obs_2": [2], "obs_3": [3], "action_masks": [3]}
    readings = {
        "obs_0": trace["obs_camera"].transpose(0, 3, 1, 2) / 255,
        "obs_1": trace["obs_gear"],
        "obs_2": trace["obs_speed"],
        "obs_3": trace["obs_touch"],
        "action_masks": np.ones((len(trace["obs_gear"]), 3)),
    }
    for output, actions in (("continuous", ["action_aim", "action_move"]), ("discrete", ["action_fire"])):
        assert_close(
            unity.play(readings, trace["episode_start"], f"{output}_actions"), joined(trace, actions)
        )


def test_users_names_stay_out_of_the_file_and_the_readme(bundle, tmp_path):
    written = package(bundle(AWKWARD), "unity", tmp_path / "out")
    assert list(MlAgents(written.folder / f"{AWKWARD}.onnx").shapes)[:2] == ["obs_0", "obs_1"]
    assert "| `eye_left_u0022` |" in (written.folder / "README.md").read_text()


def test_unity_draws_from_the_originals_distribution(bundle, tmp_path):
    unity, trace, rows = in_unity(bundle("logits"), tmp_path), trace_of(bundle("logits")), 20_000
    (branches,) = unity.constants["discrete_action_output_shape"].astype(int)
    step = trace["action_mask"].sum(axis=1).argmax()
    given = {"obs_0": trace["obs"][step], "action_masks": trace["action_mask"][step]}
    outputs = unity.run({name: np.repeat(x[None], rows, axis=0) for name, x in given.items()})
    assert (outputs["deterministic_discrete_actions"] == trace["action"][step]).all()
    counts = [
        np.bincount(x, minlength=n) for x, n in zip(outputs["discrete_actions"].T, branches, strict=True)
    ]
    np.testing.assert_allclose(np.concatenate(counts) / rows, np.exp(trace["logits"][step]), atol=0.02)


def test_unity_draws_gaussians(bundle, tmp_path):
    unity, trace, rows = in_unity(bundle("sampling"), tmp_path), trace_of(bundle("sampling")), 20_000
    outputs = unity.run({"obs_0": np.repeat(trace["obs"][:1], rows, 0), "action_masks": np.ones((rows, 7))})
    mode = joined(trace, ["action_torque", "action_steering"])[0]
    assert_close(outputs["deterministic_continuous_actions"][0], mode)
    steering = outputs["continuous_actions"][:, 2:]
    np.testing.assert_allclose(steering.mean(axis=0), mode[2:], atol=0.06)
    np.testing.assert_allclose(np.cov(steering.T), [[1.0, 0.8], [0.8, 2.0]], atol=0.12)
    assert abs(np.corrcoef(outputs["continuous_actions"][:, 0], steering[:, 0])[0, 1]) < 0.05


def test_the_unity_file_is_read_back_as_one_of_ml_agents(bundle, tmp_path):
    in_unity(bundle("pendulum"), tmp_path)
    policyport.export(tmp_path / "out/Agent 1.0.onnx", tmp_path / "again")
    trace = trace_of(bundle("pendulum"))
    assert_close(policyport.load(tmp_path / "again").predict(trace["obs"])[0], trace["action"])


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("godot", "lstm", r"has memory \(state_0, state_1\).* --to c"),
        ("godot", "mlp", "clamps actions to ±1, and 'action' has no bounds"),
        ("godot", "pendulum", r"clamps actions to ±1.*multiply by 2.*\n.* --set scale_actions=true$"),
        ("godot", "shifted", r"add -1 to get `action`.*\n.* --set shift_choices=true$"),
        ("unity", "shifted", r"add -1 to get `action`.*\n.* --set shift_choices=true$"),
        ("godot", "integers", "how many choices"),
        ("unity", "integers", "how many choices"),
        ("unity", "determinant", r"cannot be written for Unity.*\n  Det in layer"),
        ("unity", "remembers", "remembers what it drew.* without --sample"),
    ],
)
def test_refuses_what_the_engine_would_change(bundle, tmp_path, kind, name, message):
    with pytest.raises(InputError, match=message):
        package(bundle(name), kind, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("godot", {"scale_actions": "false"}, "--set scale_actions=true"),
        ("godot", {"scale_actions": "maybe"}, "neither true nor false"),
        ("unity", {"scale_actions": True}, "Unknown setting scale_actions"),
    ],
)
def test_only_a_clear_yes_opts_in(bundle, tmp_path, kind, settings, message):
    with pytest.raises(InputError, match=message):
        package(bundle("pendulum"), kind, tmp_path / "out", settings=settings)


@pytest.mark.parametrize(("kind", "name"), [("godot", "pendulum"), ("godot", "shifted"), ("unity", "gru")])
def test_a_file_that_acts_otherwise_is_not_written(bundle, tmp_path, monkeypatch, kind, name):
    source, right = bundle(name), wrapping.from_floats
    monkeypatch.setattr(wrapping, "from_floats", lambda x, spec: right(x * -1, spec))
    with pytest.raises(VerificationError, match=f"not written, because {kind.title()}"):
        package(source, kind, tmp_path / "out", settings=AGREED[kind])
    assert not list(tmp_path.iterdir())
