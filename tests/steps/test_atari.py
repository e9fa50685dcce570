"""Atari from raw frames: a bare emulator, driven as the report says, against the really wrapped one."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import policyport
from tests.steps.stacks import TARGETS, Network

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
STEPS = 60


def emulator(game="Breakout", **options):
    gym.register_envs(ale_py)
    return gym.make(
        f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0, max_episode_steps=400, **options
    )


def skip(env, action):
    """Repeat `action` for four frames, and give the last two."""
    return [env.step(action)[0] for _ in range(4)][-2:]


def test_stable_baselines_atari_policy_plays_from_raw_frames(tmp_path):
    env = VecFrameStack(
        DummyVecEnv([lambda: AtariWrapper(emulator(), noop_max=0, terminal_on_life_loss=False)]), 4
    )
    model = DQN(
        "CnnPolicy",
        env,
        buffer_size=1,
        seed=0,
        policy_kwargs={"features_extractor_kwargs": {"features_dim": 16}},
    )
    env.seed(1)
    seen = [env.reset(), *(env.step(np.array([step % 4]))[0] for step in range(40))]
    with torch.no_grad():  # so that the action depends on what moves
        values = model.q_net(model.policy.obs_to_tensor(np.concatenate(seen))[0])
        model.q_net.q_net[-1].bias -= values.mean(0)
        for weight in model.q_net.q_net[-1].parameters():
            weight /= values.std(0).mean() * 100
    report = policyport.export(model, tmp_path, env=env, to=TARGETS, episodes=1)
    assert report.left_to_user == [
        "repeating each action for 4 frames, and passing the maximum of the last two, byte by byte",
        "taking the actions 1 (fire) and 2 after each reset",
    ]

    env.seed(1)
    observation, expected = env.reset(), []
    for _ in range(STEPS):
        expected.append(model.predict(observation, deterministic=True)[0][0])
        observation, *_ = env.step(np.array(expected[-1:]))
    assert len(set(expected)) > 1
    for target in TARGETS:
        policy, bare, actions = policyport.load(tmp_path, target), emulator(), []
        bare.reset(seed=1)
        skip(bare, 1)
        frames = skip(bare, 2)
        for _ in range(STEPS):
            actions.append(policy.act(np.maximum(*frames)))
            frames = skip(bare, actions[-1])
        assert actions == expected, target


@pytest.mark.parametrize(
    ("game", "options"),
    [("MsPacman", {}), ("Seaquest", {"scale_obs": True, "grayscale_obs": False, "screen_size": (40, 30)})],
)
def test_gymnasiums_preprocessing_is_exact(game, options, tmp_path):
    env = gym.wrappers.FrameStackObservation(
        gym.wrappers.AtariPreprocessing(emulator(game), noop_max=0, **options), 2
    )
    network = Network(env.reset(seed=0)[0], env.action_space.n)
    settings = {"head": "argmax", "to": TARGETS, "episodes": 1}
    report = policyport.export(network, tmp_path, env=env, **settings)
    assert ("the brighter of the last two" in report.left_to_user[0]) == (not options)

    policies, bare = [policyport.load(tmp_path, target) for target in TARGETS], emulator(game)
    observation, frame = env.reset(seed=1)[0], bare.reset(seed=1)[0]
    states = [None] * len(policies)
    for step in range(STEPS):
        for index, policy in enumerate(policies):
            _, states[index] = policy.predict(frame, states[index])
            np.testing.assert_allclose(
                states[index]["state_frames"].ravel(), observation[-1].ravel(), atol=1e-6
            )
        observation, (earlier, last) = env.step(step % 5)[0], skip(bare, step % 5)
        brightness = [np.round(x @ [0.2989, 0.587, 0.114])[..., None] for x in (earlier, last)]
        frame = (
            np.maximum(earlier, last) if options else np.where(brightness[0] > brightness[1], earlier, last)
        )
