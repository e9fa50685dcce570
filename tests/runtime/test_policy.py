import shutil

import gymnasium
import numpy as np
import pytest
import torch

import policyport
from tests.policies.modules import Sampling, mlp
from tests.support import AVAILABLE, STORED_BUNDLE

OBS, MASK = {"gear": [1], "joints": [0.5, -1.0, 2.0]}, [True, False, True, True]


@pytest.fixture(scope="module")
def everywhere(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everywhere")
    policyport.export(STORED_BUNDLE, folder, to=[target for target in AVAILABLE if target != "savedmodel"])
    return folder


@pytest.mark.parametrize("target", [target for target in AVAILABLE if target != "savedmodel"])
@pytest.mark.parametrize(
    ("obs", "mask", "message"),
    [
        (OBS | {"joints": np.zeros(4, "f4")}, MASK, r"obs_joints has shape \(4,\), expected \(3,\)"),
        (OBS | {"joints": np.zeros((1, 3), "f4")}, MASK, "predict takes a batch"),
        ({"gear": [1]}, MASK, r"lacks obs\['joints'\]"),
        (np.zeros(4), MASK, "lacks obs"),
        (OBS | {"joints": np.array([0, np.nan, 0], "f4")}, MASK, "obs_joints holds NaN"),
        (OBS | {"joints": [0, 1e300, 0]}, MASK, "obs_joints holds infinity"),
        (OBS | {"joints": "abc"}, MASK, "obs_joints must hold numbers"),
        (OBS | {"gear": [0.5]}, MASK, "obs_gear is int32 and takes whole numbers"),
        (OBS, np.zeros(4, bool), "action_mask allows no legal action"),
        (OBS, [True] * 3, "action_mask has shape"),
        (OBS, None, "needs action_mask"),
    ],
)
def test_act_refuses_bad_input_and_keeps_its_state(everywhere, target, obs, mask, message):
    policy, twin = policyport.load(everywhere, target), policyport.load(everywhere, target)
    for one in (policy, twin):
        one.act(OBS, action_mask=MASK)
    with pytest.raises(policyport.InputError, match=message):
        policy.act(obs, action_mask=mask)
    assert policy.step(OBS, action_mask=MASK) == twin.step(OBS, action_mask=MASK)


def test_predict_resets_only_the_rows_that_start_an_episode():
    policy = policyport.load(STORED_BUNDLE)
    batch = {key: np.array([value] * 2) for key, value in OBS.items()}
    state = {"state_frames_gear": np.full((2, 1), 2.0), "state_frames_joints": np.full((2, 3), -9.0)}
    fresh = policy.predict(batch, action_masks=[[True] * 4] * 2)[0]
    carried = policy.predict(batch, state, action_masks=[[True] * 4] * 2)[0]
    mixed = policy.predict(batch, state, [True, False], action_masks=[[True] * 4] * 2)[0]
    assert fresh[0] != carried[0]
    assert mixed.tolist() == [fresh[0], carried[1]]
    assert (state["state_frames_joints"] == -9).all()
    with pytest.raises(policyport.InputError, match="episode_start has 3 rows"):
        policy.predict(batch, state, [True] * 3, action_masks=[MASK] * 2)


def test_policy_onnx_is_usable_alone(tmp_path):
    alone = policyport.load(shutil.copy(STORED_BUNDLE / "policy.onnx", tmp_path))
    assert alone.step(OBS, action_mask=MASK) == policyport.load(STORED_BUNDLE).step(OBS, action_mask=MASK)


@pytest.mark.parametrize(
    ("path", "target", "message"),
    [
        (STORED_BUNDLE, "c", "Add it with: policyport export"),
        (STORED_BUNDLE, "tensorrt", "Unknown target"),
        (STORED_BUNDLE.parent, "onnx", "not a bundle"),
        (STORED_BUNDLE / "absent", "onnx", "does not exist"),
        (STORED_BUNDLE / "trace.npz", "onnx", "neither a bundle nor an ONNX file"),
    ],
)
def test_load_says_what_is_missing(path, target, message):
    with pytest.raises(policyport.InputError, match=message):
        policyport.load(path, target)


def test_sb3s_evaluate_policy_accepts_it(tmp_path):
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv

    net = mlp(4, 8, 2)
    policyport.export(net, tmp_path, obs_shape=(4,), head="argmax")

    class Original:
        def predict(self, obs, **_):
            return net(torch.tensor(obs)).argmax(1).numpy(), None

    def returns(model):
        env = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * 2)
        env.seed(0)
        return evaluate_policy(model, env, 4, return_episode_rewards=True, warn=False)

    assert returns(policyport.load(tmp_path)) == returns(Original())
    with pytest.raises(policyport.InputError, match="mask would be ignored"):
        policyport.load(tmp_path).act(np.zeros(4), action_mask=[True, False])


@pytest.mark.slow
def test_the_seed_fixes_the_draws(tmp_path):
    policyport.export(Sampling(), tmp_path, obs_shape=(6,), sample=True)

    def draws(seed, **keywords):
        return policyport.load(tmp_path, seed=seed).predict(np.zeros((8, 6)), **keywords)[0]["torque"]

    np.testing.assert_array_equal(draws(1), draws(1))
    assert len(np.unique(draws(1), axis=0)) == 8
    assert not np.array_equal(draws(1), draws(2))
    assert len(np.unique(draws(1, deterministic=True), axis=0)) == 1
