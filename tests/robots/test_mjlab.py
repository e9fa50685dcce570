"""What mjlab's metadata lacks, or holds wrongly."""

import pytest

import policyport
from policyport.contract.facts import Facts
from policyport.robots.formats.reading import read_controller
from tests.robots.programs import Mjlab, write
from tests.robots.test_formats import export
from tests.support import manifest_of

OPTIONS = {
    "term_scales": "joint_pos:1,2,3, joint_vel:0.05, height_scan:0.2",
    "term_clips": "base_ang_vel:-1,1",
    "term_history": "joint_vel:2",
}


def read(program, folder, **answers):
    return read_controller(program.save(folder), Facts(answers))


def before_1_5_1():
    program = Mjlab()
    program.settings = {key: x for key, x in program.settings.items() if "observation_terms" not in key}
    return program


def test_the_period_is_asked_for(tmp_path):
    with pytest.raises(policyport.MissingFacts, match=r"--set period=0\.02"):
        export(Mjlab(), tmp_path, settings={})
    _, report = export(Mjlab(), tmp_path, settings={"period": 0.01, "term_sizes": "height_scan:5"})
    assert (report.warnings, manifest_of(tmp_path / "out")["controller"]["period"]) == ([], 0.01)


def test_missing_scales_clips_and_histories_are_asked_for(tmp_path):
    usual = "term_scales=height_scan:0.2 --set term_clips=none --set term_history=none"
    with pytest.raises(policyport.MissingFacts, match=usual):
        export(before_1_5_1(), tmp_path)
    answered = read(before_1_5_1(), tmp_path, period=0.02, **OPTIONS)
    assert answered.controller == read(Mjlab(), tmp_path, period=0.02).controller
    with pytest.raises(policyport.InputError, match="term_scales names scan"):
        read(before_1_5_1(), tmp_path, term_scales="scan:2")


def config():
    functions = (
        "builtin_sensor",
        "projected_gravity",
        "joint_pos_rel",
        "joint_vel_rel",
        "last_action",
        "generated_commands",
        "height_scan",
    )
    names = Mjlab().settings["observation_names"].split(",")
    terms = {
        name: {"func": f"mjlab.envs.mdp.observations.{x}"} for name, x in zip(names, functions, strict=True)
    }
    terms["base_ang_vel"]["clip"], terms["height_scan"]["scale"] = [-1, 1], 0.2
    terms["joint_pos"]["scale"] = [1, 2, 3]
    terms["joint_vel"] |= {"scale": 0.05, "history_length": 2}
    return terms, {
        "decimation": 8,
        "sim": {"mujoco": {"timestep": 0.005}},
        "observations": {"actor": {"terms": terms}},
        "actions": {"joint_pos": {"entity_name": "robot", "actuator_names": [".*"]}},
    }


def test_the_runs_config_answers_if_it_has_the_same_terms(tmp_path):
    expected, (terms, settings) = read(Mjlab(), tmp_path, period=0.04).controller, config()
    write(tmp_path / "params/env.yaml", settings)
    file, facts = before_1_5_1().save(tmp_path), Facts()
    assert (read_controller(file, facts).controller, facts.open) == (expected, {})
    del terms["command"]
    write(tmp_path / "params/env.yaml", settings)
    read_controller(file, facts)
    assert list(facts.open) == ["period", *OPTIONS]


def test_the_config_chooses_joints_and_shows_a_users_function(tmp_path):
    program, (terms, settings) = Mjlab(), config()
    program.settings["action_scale"] = "0.5"
    terms["joint_vel"]["params"] = {"asset_cfg": {"name": "robot", "joint_names": ["wheel", "h.*"]}}
    terms["projected_gravity"]["func"] = "my_task.projected_gravity"
    action = {
        "actuator_names": ["wheel", "knee"],
        "use_default_offset": False,
        "offset": {"knee": 2},
        "clip": {"wheel": [-1, 1]},
    }
    write(tmp_path / "params/env.yaml", settings | {"actions": {"joint_pos": action}})
    found = read(program, tmp_path).controller
    assert (found.observation[1].name, found.observation[3].joints) == ("projected_gravity", (0, 2))
    assert (found.action.joints, found.action.offset, found.action.target_limits[1]) == (
        (1, 2),
        (2, 0),
        (-1, 1),
    )


def test_a_motors_gain_and_bias_are_no_pd_gains(tmp_path):
    program = Mjlab()
    program.settings |= {"joint_stiffness": "10.000,1.000,30.000", "joint_damping": "1.000,-0.000,3.000"}
    found = read(program, tmp_path)
    assert (found.controller.stiffness, found.controller.damping) == (None, None)
    assert any("PD gains" in str(finding) for finding in found.findings)


@pytest.mark.parametrize("scale", ["0.5", "0.500,0.500"])
def test_a_passive_joint_is_seen_and_not_driven(scale, tmp_path):
    program, facts = Mjlab(), Facts()
    program.settings |= {"joint_stiffness": "10,30", "joint_damping": "1,3", "action_scale": scale}
    with pytest.raises(policyport.MissingFacts, match="driven_joints=VALUE --set term_sizes=VALUE"):
        read_controller(program.save(tmp_path), facts)
    found = read(program, tmp_path, driven_joints="wheel,hip", term_sizes="height_scan:5").controller
    assert (found.action.joints, found.stiffness, found.damping) == ((0, 2), (10, 0, 30), (1, 0, 3))
    assert [term.size for term in found.observation[2:5]] == [3, 3, 2]
    with pytest.raises(policyport.InputError, match="driven_joints=hip,toe does not fit"):
        read(program, tmp_path, driven_joints="hip,toe")
