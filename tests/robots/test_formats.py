"""Each format of a controller, against what its deployment program does."""

import copy
import functools
import operator
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml

import policyport
from policyport.contract.facts import Facts
from policyport.contract.manifest import Manifest
from policyport.robots import step as controller_steps
from policyport.robots.fitting import ControllerFile
from policyport.robots.formats.reading import read_controller
from policyport.robots.step import ControllerStep
from policyport.runtime.runners import open_policy
from tests.robots.programs import (
    KD,
    KP,
    MAP,
    NAMES,
    POSE,
    PROGRAMS,
    Gym,
    Lab,
    Mjlab,
    Playground,
    Sar,
    network,
    readings,
    write,
)
from tests.steps.test_memory import LowPass
from tests.support import AVAILABLE, assert_same_action, manifest_of, names_of

TARGET = "c" if "c" in AVAILABLE else "tflite"


def export(program, folder, **options):
    net = network(program.width, getattr(program, "outputs", 3))
    options = {"controller": options.pop("controller", None) or program.save(folder), **options}
    options.setdefault("settings", dict(getattr(program, "answers", {})))
    if isinstance(program, Mjlab):
        options.setdefault("obs_shape", program.width)
    return net, policyport.export(net, folder / "out", **options)


def assert_acts_like(program, net, bundle, target="onnx"):
    policy, rows = policyport.load(bundle, target), list(readings(**dict(program.inputs)))
    for episode in (rows[:20], rows[20:]):
        policy.reset()
        for row, expected in zip(episode, program.play(net, episode), strict=True):
            assert_same_action(policy.act(row), expected.astype("f4"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_controller_acts_as_its_program_does(name, tmp_path):
    program = PROGRAMS[name]()
    net, report = export(program, tmp_path, to=[TARGET])
    assert_acts_like(program, net, tmp_path / "out", TARGET)
    assert "policyport's reading of the files" in report.witness
    sensors = [
        "orientation",
        "angular_velocity",
        "joint_position",
        "joint_velocity",
        "command",
        *dict(program.inputs),
    ]
    assert names_of(tmp_path / "out", "inputs")[: len(sensors) + 1] == [
        *(f"obs_{x}" for x in sensors),
        "state_last_action",
    ]
    # What the manifest holds is a file in policyport's own format.
    own = write(tmp_path / "own.yaml", manifest_of(tmp_path / "out")["controller"])
    assert policyport.inspect(own)["controller"] == manifest_of(tmp_path / "out")["controller"]


class Sensors(gymnasium.Env):
    """It gives the made-up readings, whatever the targets are."""

    def __init__(self):
        self.rows = list(readings())
        boxes = {name: gymnasium.spaces.Box(-np.inf, np.inf, x.shape) for name, x in self.rows[0].items()}
        self.observation_space = gymnasium.spaces.Dict(boxes)
        self.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.rows[0], {}

    def step(self, action):
        self.steps += 1
        return self.rows[self.steps], 0.0, False, self.steps == len(self.rows) - 1, {}


def test_a_wrapper_stands_outside_the_controller(tmp_path):
    program, rows = Gym(), list(readings())
    net, _ = export(program, tmp_path, env=LowPass(Sensors()), episodes=1)
    policy, filtered = policyport.load(tmp_path / "out"), np.full(3, 0.5)
    for row, targets in zip(rows, program.play(net, rows), strict=True):
        filtered = 0.8 * filtered + 0.2 * targets
        assert_same_action(policy.act(row), filtered.astype("f4"))


def test_a_phase_for_each_leg_needs_format_3(tmp_path):
    net, _ = export(program := Playground(), tmp_path, to=["onnx", TARGET])
    assert_acts_like(program, net, tmp_path / "out", TARGET)
    assert manifest_of(tmp_path / "out")["format_version"] == 3


@pytest.mark.parametrize(("robot", "width"), [("go1", 48), ("g1", 103)])
def test_the_examples_are_as_wide_as_playgrounds_networks(robot, width):
    file = Path(__file__).parents[2] / f"examples/playground/{robot}.yaml"
    assert read_controller(file, Facts()).controller.width == width


def test_the_phase_at_rest_is_asked_for_and_only_where_there_is_one(tmp_path):
    with pytest.raises(policyport.MissingFacts, match="--set still_below=VALUE"):
        export(Lab(), tmp_path, settings={})
    assert "`still_below`" in policyport.inspect(Lab().save(tmp_path))["notes"][-1]
    with pytest.raises(policyport.InputError, match="still_below does not apply"):
        export(Lab(by_frame=True), tmp_path, settings={"still_below": 0.1})


def test_the_keyboards_command_is_the_command(tmp_path):
    usual, program = policyport.inspect(Lab().save(tmp_path)), Lab()
    terms = program.settings["observations"].items()
    program.settings["observations"] = {
        key.replace("velocity_c", "keyboard_velocity_c"): x for key, x in terms
    }
    assert policyport.inspect(program.save(tmp_path)) == usual


def test_the_manifest_is_in_the_robots_order(tmp_path):
    def in_robot_order(values):
        return [values[MAP.index(joint)] for joint in range(3)]

    lab, sar = (policyport.inspect(program.save(tmp_path))["controller"] for program in (Lab(), Sar()))
    assert (lab["stiffness"], lab["damping"], lab["default_position"]) == (KP, KD, in_robot_order(POSE))
    assert (sar["stiffness"], sar["torque_limits"]) == (in_robot_order(KP), in_robot_order([3, 4, 5]))
    assert (sar["joint_names"], sar["wheels"], sar["period"]) == (NAMES, [2], 0.02)


@pytest.mark.parametrize("gains", [[1, 2, 0, 0, 3], [1, 2, 3]])
def test_a_robot_that_lacks_some_motors(gains, tmp_path):
    program = Lab()
    program.settings |= {"joint_ids_map": [0, 1, 4], "stiffness": gains, "damping": gains}
    found = policyport.inspect(program.save(tmp_path))["controller"]
    assert (found["motors"], found["stiffness"]) == ([0, 1, 4], [1, 2, 3])


def test_a_file_written_by_hand_with_a_recurrent_checkpoint_in_groups(tmp_path):
    memory, last = torch.nn.GRU(8, 5), torch.nn.Linear(5, 2)
    weights = {
        **{f"rnn.rnn.{k}": x for k, x in memory.state_dict().items()},
        **{f"mlp.0.{k}": x for k, x in last.state_dict().items()},
    }
    torch.save(
        {"actor_state_dict": weights | {"distribution.std_param": torch.ones(2)}}, tmp_path / "model_1.pt"
    )
    (tmp_path / "own.yaml").write_text("""
        period: 0.01
        joint_names: [hip, knee, wheel]
        default_position: [0.1, -0.4, 0.7]
        observation:
          - {name: command, scale: 2}
          - {name: joint_velocity, joints: [wheel, hip, knee]}
          - {name: phase, cycle: 0.25, first_step: 0, still_below: 2.5}
        action: {joints: [knee, hip], scale: 0.5}
    """)
    settings = {"observation_groups": "a:3,b:5", "activation": "elu"}
    policyport.export(
        tmp_path / "model_1.pt", tmp_path / "out", controller=tmp_path / "own.yaml", settings=settings
    )
    policy, hidden = policyport.load(tmp_path / "out"), None
    for step, row in enumerate(readings()):
        wave = np.exp(2j * np.pi * step / 25) * (np.linalg.norm(row["command"]) >= 2.5)
        seen = np.float32([[*row["command"] * 2, *row["joint_velocity"][MAP], wave.imag, wave.real]])
        x, hidden = memory(torch.tensor(seen), hidden)
        knee, hip = last(x)[0].tolist()
        assert_same_action(policy.act(row), np.float32([hip / 2 + 0.1, knee / 2 - 0.4, 0.7]))


@pytest.mark.slow
@pytest.mark.parametrize(("period", "cycle"), [(0.02, 0.8), (0.0166, 0.7311)])
def test_the_phase_stays_exact_for_hours(period, cycle, tmp_path):
    own = {
        "period": period,
        "default_position": [0, 0],
        "observation": [{"name": "phase", "cycle": cycle}],
        "action": {"scale": 1},
    }
    policyport.export(
        torch.nn.Identity(), tmp_path / "out", controller=write(tmp_path / "own.yaml", own), to=[TARGET]
    )
    manifest, steps = Manifest.from_json(manifest_of(tmp_path / "out")), round(3 * 3600 / period)
    run, signature = open_policy(TARGET, tmp_path / "out", manifest), manifest.signature
    inputs = {
        x.name: np.ones((1, *x.shape), x.dtype) for x in signature.step_inputs
    } | signature.initial_state(1)
    for _ in range(steps):  # in the engine alone, since Python's checks of a reading take most of a step
        outputs = run(inputs)
        inputs["state_phase"] = outputs["next_state_phase"]
    action = outputs["action"][0]
    angle = 2 * np.pi * (steps * period % cycle) / cycle
    np.testing.assert_allclose(action, [np.sin(angle), np.cos(angle)], atol=2e-6)


def _terms(**changed):
    return lambda x: replace(
        x,
        observation=tuple(
            replace(term, **{k: f(term) for k, f in changed.items()}) for term in x.observation
        ),
    )


MISREADINGS = {
    "the newest first": _terms(history=lambda term: term.history[::-1]),
    "history by term": lambda x: replace(x, history_layout="term"),
    "history filled with zeros": lambda x: replace(x, history_fill="zeros"),
    "sensors in the robot's order": _terms(joints=lambda term: tuple(sorted(term.joints))),
    "targets in the policy's order": lambda x: replace(x, action=replace(x.action, joints=(0, 1, 2))),
    "scaled before the clip": _terms(scale_first=lambda term: True),
    "commands not clamped": lambda x: replace(x, command_limits=None),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_a_misreading_in_the_graph_fails_verification(name, tmp_path, monkeypatch):
    def misread(right):
        return lambda step, *given: right(
            replace(step, controller=MISREADINGS[name](step.controller)), *given
        )

    for method in ("initial_state", "observe", "act"):
        monkeypatch.setattr(ControllerStep, method, misread(getattr(ControllerStep, method)))
    with pytest.raises(policyport.VerificationError):
        export(Lab(by_frame=True), tmp_path)


@pytest.mark.parametrize("name", MISREADINGS)
def test_a_misreading_of_the_file_differs_from_its_program(name, tmp_path, monkeypatch):
    right, program = ControllerFile.fitted, Lab(by_frame=True)
    monkeypatch.setattr(ControllerFile, "fitted", lambda *given: MISREADINGS[name](right(*given)))
    net, _ = export(program, tmp_path)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_acts_like(program, net, tmp_path / "out")


def test_a_quaternion_read_as_xyzw_fails_verification(tmp_path, monkeypatch):
    monkeypatch.setattr(
        controller_steps, "_FACTORS", [[(i + 3) % 4 for i in x] for x in controller_steps._FACTORS]
    )
    with pytest.raises(policyport.VerificationError):
        export(Gym(), tmp_path)


def test_a_last_action_that_is_remembered_wrongly_fails_verification(tmp_path, monkeypatch):
    right = ControllerStep.act

    def act(step, action, state):
        targets = right(step, action, state)
        state["last_action"] *= 1.01
        return targets

    monkeypatch.setattr(ControllerStep, "act", act)
    with pytest.raises(policyport.VerificationError):
        export(Gym(), tmp_path)


FAULTS = [
    (Lab, "joint_ids_map", [0, 0, 1], "joint_ids_map .* no permutation"),
    (Lab, "joint_ids_map", [2, 0, 3], "joint_ids_map .* no permutation"),
    (Lab, "joint_ids_map", [1, 0], "joint_ids_map .* no permutation"),
    (Sar, "joint_mapping", [0, 1, -1], "joint_mapping .* no permutation"),
    (Lab, "damping", [1, 2], "damping .* has 2 numbers, but there are 3 joints"),
    (Lab, "stiffness", [1, 2, 3, 4], "stiffness .* has 4 numbers"),
    (Gym, "default_angles", [0, 0], "default_angles .* has 2 numbers"),
    (Gym, "kps", [1, float("nan"), 1], "kps .* finite"),
    (Gym, "num_obs", 18, "add up to 20, but robot.yaml states 18: angular_velocity 3, gravity 3"),
    (Sar, "num_of_dofs", 10**12, "num_of_dofs .* cannot be read"),
    (Sar, "observations", ["dof_poss"], "names the term dof_poss. Is it dof_pos"),
    (Sar, "clip_actions_upper", None, "clip_actions_lower .* no bound on the other side"),
    (Gym, "action_filter", 0.8, "action_filter .* is unknown"),
    (Sar, "observations_history_priority", "space", "is 'space', which cannot be read"),
    (Sar, "observations_history", [0, 10**9], "over the limit"),
    (Lab, "observations.base_ang_vel.history_lenght", 2, "Is it history_length"),
    (
        Lab,
        "observations.base_ang_vel.scale",
        [1, 2],
        "has 2 numbers, but there are 3 values in base_ang_vel",
    ),
    (Lab, "observations.base_ang_vel.history_length", 4, "add up to 33.*angular_velocity 3 × 4"),
    (Lab, "observations.projected_gravity.params.frame", "torso", "frame .* is unknown"),
    (Lab, "actions.GripperAction", {"scale": 1}, "unknown action"),
    (Lab, "actions.JointPositionAction.clip", [[1, 0]] * 3, "low bound above"),
]


@pytest.mark.parametrize(("kind", "key", "value", "named"), FAULTS)
def test_bad_settings_are_named(kind, key, value, named, tmp_path):
    program = kind()
    program.settings, (*path, last) = copy.deepcopy(program.settings), key.split(".")
    functools.reduce(operator.getitem, path, program.settings)[last] = value
    with pytest.raises(policyport.InputError, match=f"(?s){named}"):
        export(program, tmp_path)
    assert not (tmp_path / "out").exists()


def test_settings_of_another_network_or_without_their_base(tmp_path):
    file = Sar().save(tmp_path)
    torch.onnx.export(network(20), (torch.zeros(1, 20),), tmp_path / "other.onnx", verbose=False)
    for source in (tmp_path / "other.onnx", torch.jit.script(network(20))):
        with pytest.raises(policyport.InputError, match=r"add up to 63.*linear_velocity 3 × 3"):
            policyport.export(source, tmp_path / "out", controller=file)
    with pytest.raises(policyport.InputError, match="drives 3 joints"):
        policyport.export(network(63, outputs=4), tmp_path / "out", controller=file)
    with pytest.raises(policyport.InputError, match=r"Pass the config\.yaml"):
        policyport.inspect(tmp_path / "bot/base.yaml")
    with pytest.raises(policyport.InputError, match="no controller in"):
        policyport.export(network(20), tmp_path / "out", controller=tmp_path / "other.onnx")
    (tmp_path / "bot/base.yaml").unlink()
    with pytest.raises(policyport.InputError, match=r"needs the robot's base\.yaml"):
        policyport.export(network(63), tmp_path / "out", controller=file)


@pytest.mark.slow
def test_inspect_prints_a_file_to_start_from(cli, tmp_path):
    program = Sar()
    program.base["joint_names"] = ["hip\x1b[2J", 'k"née */', "wheel??/"]
    printed = cli("inspect", program.save(tmp_path)).stdout
    assert "\x1b" not in printed
    assert yaml.safe_load(printed)["joint_names"] == program.base["joint_names"]
    (tmp_path / "own.yaml").write_text(printed)
    net, _ = export(program, tmp_path, controller=tmp_path / "own.yaml", to=[TARGET])
    assert_acts_like(program, net, tmp_path / "out", TARGET)
    assert "history_fill: zeros" in cli("inspect", tmp_path / "out").stdout
