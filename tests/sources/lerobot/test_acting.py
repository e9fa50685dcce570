"""Configurations that the corpus lacks, each against LeRobot's own actions."""

from dataclasses import dataclass

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from lerobot import processor
from lerobot.configs import NormalizationMode

import policyport
from tests.sources.lerobot.policies import LEFT, RIGHT, SCENE, STATE, assert_acts_like, episode, trained
from tests.support import assert_same_action, manifest_of, names_of, replay_in_onnxruntime


def test_quantiles_joint_steps_and_renamed_keys(tmp_path):
    modes = {"STATE": "QUANTILES", "ENV": "MIN_MAX", "ACTION": "QUANTILE10"}
    original = trained(normalization_mapping={key: NormalizationMode(x) for key, x in modes.items()})
    original.pre.steps[0].rename_map = {"observation.joints": STATE}
    original.pre.steps[1:1] = [
        processor.JointReorderProcessorStep({STATE: [2, 0, 1]}),
        processor.JointAffineProcessorStep([2.0, -0.5], [0.1, 0.2]),
    ]
    original.post.steps += [
        processor.JointAffineProcessorStep([2.0, -0.5], [0.1, 0.2], inverse=True),
        processor.JointReorderProcessorStep(action_indices=[1, 2]),
    ]
    policyport.export(original.save(tmp_path / "saved"), tmp_path / "out")
    assert names_of(tmp_path / "out", "inputs")[0] == "obs_observation_joints"
    assert_acts_like(original, tmp_path / "out")


def test_an_ensemble_of_relative_actions_is_anchored_at_each_step(tmp_path):
    original = trained().with_relative_actions()
    policyport.export(original.live, tmp_path, settings={"ensemble": 0.3}, outputs=["chunk"])
    assert original.policy.config.temporal_ensemble_coeff is None
    ensembling = trained(temporal_ensemble_coeff=0.3, n_action_steps=1).with_relative_actions()
    assert_acts_like(ensembling, tmp_path)


def test_the_chunk_is_the_whole_plan_in_the_robots_units(tmp_path):
    original = trained().with_relative_actions()
    policyport.export(original.live, tmp_path, settings={"chunk_steps": 2}, outputs=["chunk"])
    observations, policy = episode(tmp_path, 6), policyport.load(tmp_path)
    steps = [policy.step(obs) for obs in observations]
    assert [bool(step["planned"]) for step in steps] == [True, False] * 3
    whole = trained(n_action_steps=6).with_relative_actions().play(observations)
    for step in steps[:2]:
        assert_same_action(step["chunk"], np.array(whole))


@pytest.mark.parametrize(
    "config",
    [
        {"prediction_type": "sample", "n_obs_steps": 3, "use_film_scale_modulation": False},
        {"prediction_type": "sample", "noise_scheduler_type": "DDIM", "n_obs_steps": 1, "clip_sample": False},
    ],
    ids=["DDPM", "DDIM"],
)
def test_a_denoiser_is_one_loop_that_takes_lerobots_own_draws(config, tmp_path):
    original = trained("diffusion", **config).with_relative_actions()
    policyport.export(original.live, tmp_path, outputs=["chunk"])
    graph = onnx.load(tmp_path / "policy.onnx").graph
    sides = [x.g for node in graph.node if node.op_type == "If" for x in node.attribute]
    assert [node.op_type for side in sides for node in side.node].count("Loop") == 1

    observations = episode(tmp_path, 3)
    torch.manual_seed(5)
    expected = original.play(observations)
    torch.manual_seed(5)
    initial, *later = (torch.randn(8, 3).numpy() for _ in range(4))
    trace = {
        f"obs_{key.replace('.', '_')}": np.array([x[key] for x in observations]) for key in (STATE, SCENE)
    }
    trace |= {"noise_initial": np.array([initial] * 3), "noise_steps": np.array([later] * 3)}
    results = replay_in_onnxruntime(tmp_path / "policy.onnx", trace | {"episode_start": [True, False, False]})
    assert_same_action(results["action"], np.array(expected))
    assert results["chunk"].shape[1] == 8 - config["n_obs_steps"] + 1
    assert ("noise_steps" in names_of(tmp_path, "inputs")) == ("noise_scheduler_type" not in config)

    first, second = (policyport.load(tmp_path, seed=seed).act(observations[0]) for seed in (0, 1))
    assert not np.allclose(first, second)
    with pytest.raises(policyport.InputError, match="no deterministic action"):
        policyport.package(tmp_path, "godot", tmp_path / "game")


def test_two_cameras_that_the_preprocessor_crops_and_resizes(tmp_path):
    original = trained(shapes={RIGHT: (3, 32, 40), STATE: (3,), LEFT: (3, 32, 40)})
    original.pre.steps.insert(-1, processor.ImageCropResizeProcessorStep({LEFT: (3, 5, 50, 61)}, (32, 40)))
    saved = original.save(tmp_path / "saved")
    with pytest.raises(policyport.MissingFacts, match="observation_groups"):
        policyport.export(saved, tmp_path / "out")
    policyport.export(
        saved, tmp_path / "out", settings={"observation_groups": f"{LEFT}:60x70x3,{RIGHT}:45x90x3"}
    )
    assert_acts_like(original, tmp_path / "out")


def test_vqbet_that_selects_its_codes_in_turn(tmp_path):
    original = trained("vqbet", {STATE: (3,), LEFT: (3, 35, 38)}, sequentially_select=True)
    policyport.export(original.live, tmp_path)
    assert names_of(tmp_path, "inputs")[-2:] == ["noise_primary_code", "noise_secondary_code"]
    policy, obs = policyport.load(tmp_path, seed=0), episode(tmp_path, 1)[0]
    ours = policy.predict({key: np.repeat(x[None], 40, axis=0) for key, x in obs.items()})[0]
    torch.manual_seed(0)
    theirs = np.array([original.play([obs])[0] for _ in range(20)])
    is_among_ours = np.abs(theirs[:, None] - ours).max(axis=2).min(axis=1) < 1e-4
    assert is_among_ours.mean() > 0.7 and len(np.unique(theirs.round(3), axis=0)) > 3


def pusht():
    return gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos", max_episode_steps=24)


def test_a_closed_loop_in_pusht_with_pixels(tmp_path):
    shapes = {STATE: (2,), "observation.image": (3, 96, 96)}
    original = trained(
        "diffusion", shapes, joints=2, resize_shape=(40, 44), crop_ratio=0.9, use_group_norm=True
    )
    for step in (original.pre.steps[-1], original.post.steps[0]):
        step.stats |= {key: {"min": np.zeros(2), "max": np.full(2, 512.0)} for key in (STATE, "action")}
    report = policyport.export(original.live, tmp_path, to=["tflite"], env=pusht, episodes=1)
    assert [(x.target, x.steps) for x in report.checks if x.name == "closed loop"] == [
        ("onnx", 24),
        ("tflite", 24),
    ]
    assert report.mean_returns["tflite"] == pytest.approx(report.mean_returns["original"], abs=1e-3)
    assert names_of(tmp_path, "inputs")[:2] == ["obs_observation_state", "obs_observation_image"]
    assert manifest_of(tmp_path)["format_version"] == 3
    assert policyport.run(tmp_path, pusht, episodes=1).episodes[0].steps == 24


class Table(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        agent_pos=gymnasium.spaces.Box(-2, 2, (3,)), environment_state=gymnasium.spaces.Box(-2, 2, (4,))
    )
    action_space = gymnasium.spaces.Box(-9, 9, (3,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action.sum()), False, False, {}


class InHalves(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return {key: x / 2 for key, x in observation.items()}


def test_beneath_a_wrapper_it_takes_the_environments_own_observation(tmp_path):
    original, env = trained(), gymnasium.wrappers.TimeLimit(InHalves(Table()), 8)
    policyport.export(original.live, tmp_path, env=env)
    obs = Table().reset(seed=0)[0]
    (expected,) = original.play([{STATE: obs["agent_pos"] / 2, SCENE: obs["environment_state"] / 2}])
    assert_same_action(policyport.load(tmp_path).act(obs), expected)


@dataclass
class Squared(processor.ObservationProcessorStep):
    def observation(self, observation):
        return {**observation, SCENE: observation[SCENE] ** 2}

    def transform_features(self, features):
        return features


@dataclass
class Smoothed(Squared):
    last: object = 0.0

    def observation(self, observation):
        self.last = 0.5 * (self.last + observation[SCENE])
        return {**observation, SCENE: self.last}


def test_a_step_of_your_own_is_traced_with_trust_unless_it_remembers(tmp_path):
    original = trained()
    original.pre.steps.append(Squared())
    saved = original.save(tmp_path / "saved")
    with pytest.raises(policyport.InputError, match=r"test_acting.Squared.*--trust"):
        policyport.export(saved, tmp_path / "out")
    policyport.export(saved, tmp_path / "out", trust=True)
    assert_acts_like(original, tmp_path / "out")

    original.pre.steps[-1] = Smoothed()
    with pytest.raises(policyport.InputError, match=r"keeps memory in .*last"):
        policyport.export(original.live, tmp_path / "out")
