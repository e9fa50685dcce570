"""Isaac Lab's env.yaml, and what the rest of its run says."""

import functools
import operator

import pytest
import yaml

import policyport
from policyport.contract.facts import Facts
from policyport.robots.formats.reading import read_controller
from tests.robots.programs import NAMES, Descriptors, Env, Mjlab, network, write
from tests.robots.test_formats import export

POLICY = "observations.policy"


def read(folder, changes=(), answers=Env.answers):
    program = Env()
    for key, value in dict(changes).items():
        *path, last = key.split(".")
        functools.reduce(operator.getitem, path, program.settings)[last] = value
    return read_controller(program.save(folder), Facts(dict(answers))).controller


def test_the_facts_for_a_control_loop(tmp_path):
    found = read(tmp_path)
    assert (found.period, found.default_position, found.wheels) == (0.02, (0.1, -0.4, 0), (2,))
    assert (found.stiffness, found.damping, found.torque_limits) == ((10, 20, 0), (1, 1, 3), (9, 9, 4))
    modelled = read(tmp_path, {"scene.robot.actuators.leg.stiffness": None})
    assert (modelled.stiffness, modelled.damping) == (None, None)


def test_inspect_takes_the_answer_to_its_question(tmp_path):
    with pytest.raises(policyport.MissingFacts, match="--set joint_names=VALUE"):
        policyport.inspect(file := Env().save(tmp_path))
    assert policyport.inspect(file, settings={"joint_names": NAMES})["controller"] == read(tmp_path).to_json()


def test_everything_that_is_open_is_asked_at_once(tmp_path):
    program, phase = Env(), "unitree_rl_lab.tasks.locomotion.mdp.observations:gait_phase"
    program.settings["observations"]["policy"] |= {
        "feet": {"func": "my_robot.mdp:base_ang_vel", "params": {"any": "thing"}},
        "load": {"func": "my_robot.mdp:load"},
        "gait": {"func": phase, "params": {"period": 0.8}},
    }
    with pytest.raises(policyport.MissingFacts, match="feet, load") as asked:
        export(program, tmp_path, settings={})
    assert all(
        f"--set {name}=VALUE" in str(asked.value) for name in ("joint_names", "term_sizes", "still_below")
    )


@pytest.mark.parametrize("save", [lambda run: Descriptors().save(run / "io_descriptors"), Mjlab().save])
def test_the_run_states_the_order_of_its_joints(save, tmp_path):
    save(tmp_path)
    assert read(tmp_path, answers={}) == read(tmp_path)


def test_two_orders_in_one_run(tmp_path):
    Descriptors().save(tmp_path / "io_descriptors")
    (other := Mjlab()).settings["joint_names"] = "knee,hip,wheel"
    other.save(tmp_path)
    with pytest.raises(policyport.InputError, match="differ in their joints"):
        read(tmp_path, answers={})


def test_joints_that_are_all_spelled_out_in_order_need_no_question(tmp_path):
    changes = {f"actions.{name}.preserve_order": True for name in ("drive", "bend")}
    changes |= {
        "actions.drive.joint_names": ["wheel"],
        f"{POLICY}.motion.params.asset_cfg.preserve_order": True,
    }
    found = read(tmp_path, changes, answers={})
    assert found == read(tmp_path, changes, {"joint_names": "wheel,knee,hip"})


@pytest.mark.parametrize(("package", "driven"), [("isaaclab", (2, 0, 1)), ("omni.isaac.lab", (0, 1, 2))])
def test_an_action_of_all_joints_keeps_its_order_only_from_2_0(package, driven, tmp_path):
    action = Env().settings["actions"]["bend"] | {
        "joint_names": ["wheel", "hip|knee"],
        "preserve_order": True,
    }
    action["class_type"] = action["class_type"].replace("isaaclab", package)
    found = read(tmp_path, {"actions": {"all": action}}).action
    assert (found.joints, found.scale) == (driven, (1, 1, 0.5))


def test_the_commands_ranges_are_those_that_training_ends_with(tmp_path):
    curriculum = {"curriculum": {"speed": {"func": "my_robot.mdp:command_levels"}}}
    assert read(tmp_path, curriculum).command_limits is None
    last = {
        "commands.base_velocity.limit_ranges": dict.fromkeys(("lin_vel_x", "lin_vel_y", "ang_vel_z"), (-2, 3))
    }
    assert read(tmp_path, curriculum | last).command_limits == ((-2, 3),) * 3


def test_another_command_or_asset_is_an_input(tmp_path):
    pose = {
        "class_type": "isaaclab.envs.mdp.commands.pose_command:UniformPoseCommand",
        "ranges": {"pos_x": (0, 1)},
    }
    found = read(
        tmp_path,
        {
            "commands.base_velocity": pose,
            f"{POLICY}.speeds.scale": None,
            f"{POLICY}.pose.params.asset_cfg.name": "door",
        },
    )
    assert [(term.name, term.size) for term in found.observation[2:4]] == [("speeds", 7), ("pose", 0)]


def test_the_agents_config_names_the_groups(tmp_path):
    write(
        tmp_path / "params/agent.yaml", {"obs_groups": {"actor": ["critic", "policy"], "critic": ["critic"]}}
    )
    assert read(tmp_path).list_widths().startswith("linear_velocity 3, angular_velocity 3 × 2")


def test_the_agents_clip_holds_for_a_network_from_elsewhere(tmp_path):
    write(tmp_path / "params/agent.yaml", {"clip_actions": 1.5})
    assert read(tmp_path).action.clip == ((-1.5, 1.5),) * 2


def test_descriptors_repeat_a_scale_for_each_robot(tmp_path):
    usual, program = policyport.inspect(Descriptors().save(tmp_path)), Descriptors()
    program.settings["actions"][1]["scale"] = [[0.5]] * 4
    assert policyport.inspect(program.save(tmp_path)) == usual


def test_a_history_by_time(tmp_path):
    assert read(tmp_path, {f"{POLICY}.history_order": "time"}).history_layout == "time"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"observations": None}, "direct task"),
        ({"scene.entities": {"robot": {}}}, "mjlab's. Pass the run's ONNX file"),
        ({"actions.bend.class_type": "my_robot.mdp:JointPositionAction"}, "unknown action, my_robot"),
        ({"actions.bend.filter": 0.8}, "actions.bend.filter .* is unknown"),
        ({"actions.bend.chunk_length": 2}, "chunk_length"),
        ({"actions.bend.joint_names": ["ankle"]}, "'ankle', which matches no joint. Check that joint_names"),
        ({"actions.bend.joint_names": ["k.*", ".*e"]}, "matches knee twice"),
        ({"actions.bend.joint_names": ["*knee"]}, "no regular expression"),
        ({"actions.bend.scale": {"k.*": (1, 2)}}, "actions.bend.scale"),
        ({f"{POLICY}.down.modifiers": [{"func": "a:b"}]}, "has modifiers"),
        ({f"{POLICY}.down.params": {"frame": "torso"}}, "frame .* is unknown"),
        ({f"{POLICY}.flatten_history_dim": False}, "flatten_history_dim off"),
        ({f"{POLICY}.concatenate_terms": False}, "concatenate_terms off"),
        ({f"{POLICY}.smoothing": 0.5}, "smoothing"),
    ],
)
def test_what_cannot_be_followed_is_named(changes, named, tmp_path):
    with pytest.raises(policyport.InputError, match=named):
        read(tmp_path, changes)


def test_a_file_that_was_saved_again_with_sorted_keys(tmp_path):
    (tmp_path / "env.yaml").write_text(yaml.dump(Env().settings))
    with pytest.raises(policyport.InputError, match="sorted by name"):
        read_controller(tmp_path / "env.yaml", Facts({"joint_names": NAMES}))


@pytest.mark.parametrize("options", [{}, {"obs_shape": Descriptors.width + 187}])
def test_descriptors_that_lack_a_term_point_to_the_env_yaml(options, tmp_path):
    wider = network(Descriptors.width + 187, 2)
    with pytest.raises(policyport.InputError, match=r"height_scan\. Pass the run's params/env\.yaml"):
        policyport.export(wider, tmp_path / "out", controller=Descriptors().save(tmp_path), **options)
