"""`load_trainer` in every target, against PyTorch."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import policyport
from tests.learn import eager
from tests.learn.conftest import exported
from tests.policies.environments import VECTOR, Toy
from tests.policies.sb3 import make
from tests.support import AVAILABLE

STEPS, RATE, ROWS = 20, 1e-3, 64


def floats(rng, *shape):
    return rng.standard_normal((ROWS, *shape)).astype(np.float32)


def transitions(rng):
    discount = np.float32(0.99) * (rng.random(ROWS) < 0.8)
    given = {"obs": floats(rng, 4), "action": rng.integers(2, size=ROWS), "reward": floats(rng)}
    return given | {"discount": discount, "next_obs": floats(rng, 4)}


def draws(trainer, rng, masks=None):
    weights, obs = trainer.initial()[0], floats(rng, 6) * 3
    keywords = [{"action_mask": mask} for mask in masks] if masks is not None else [{}] * ROWS
    acted = [trainer.act(weights, row, rng=rng, **given) for row, given in zip(obs, keywords, strict=True)]
    batch = {name: np.stack([x[name] for x in acted]) for name in ("sample", "log_prob")}
    batch["log_prob"] += 0.2 * floats(rng)
    batch |= {} if masks is None else {"action_mask": masks}
    return batch | {"obs": obs, "advantage": floats(rng), "returns": floats(rng)}


def assert_learns_like(trainer, network, step, make_batch):
    (weights, optimizer), rng = trainer.initial(), np.random.default_rng(0)
    for _ in range(STEPS):
        batch = make_batch(rng)
        weights, optimizer, loss = trainer.train(weights, optimizer, batch, RATE)
        assert loss == pytest.approx(step(batch), rel=1e-4, abs=1e-5)
    parameters, layout = dict(network.named_parameters()), trainer.description["layout"]
    assert [weight["name"] for weight in layout] == [name for name in parameters if "_target" not in name]
    expected = np.concatenate([parameters[weight["name"]].detach().numpy().ravel() for weight in layout])
    assert np.abs(expected - trainer.initial()[0]).max() > 5e-3
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("target", AVAILABLE)
def test_twenty_steps_of_dqn_match_pytorch(dqn, target):
    policy = copy.deepcopy(dqn.original.policy)
    trainer = policyport.load_trainer(dqn.bundle, target)
    assert_learns_like(trainer, policy, eager.dqn_step(policy.q_net, RATE), transitions)


@pytest.mark.parametrize("target", AVAILABLE)
def test_twenty_steps_of_gaussian_ppo_match_pytorch(ppo, target):
    policy, trainer = copy.deepcopy(ppo.original.policy), policyport.load_trainer(ppo.bundle, target)
    step = eager.ppo_step(policy, RATE, ppo.original.get_env().normalize_obs)
    assert_learns_like(trainer, policy, step, lambda rng: draws(trainer, rng))


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return exported(
        tmp_path_factory, make("MaskablePPO", env=Toy(VECTOR, spaces.MultiDiscrete([3, 2]))), train="ppo"
    )


@pytest.mark.parametrize("target", AVAILABLE)
def test_twenty_steps_of_masked_discrete_ppo_match_pytorch(masked, target):
    policy, trainer = copy.deepcopy(masked.original.policy), policyport.load_trainer(masked.bundle, target)

    def make_batch(rng):
        masks = (rng.random((ROWS, 5)) < 0.6) | [False, True, False, True, False]
        batch = draws(trainer, rng, masks)
        assert np.take_along_axis(masks, batch["sample"] + [0, 3], axis=1).all()
        return batch

    assert_learns_like(trainer, policy, eager.ppo_step(policy, RATE), make_batch)


@pytest.mark.parametrize("target", AVAILABLE)
def test_twenty_steps_of_imitation_match_pytorch(imitation, target):
    network = copy.deepcopy(imitation.original).eval()
    trainer = policyport.load_trainer(imitation.bundle, target)

    def make_batch(rng):
        return {"obs": floats(rng, 2, 10, 10), "action": rng.integers(3, size=ROWS)}

    assert_learns_like(trainer, network, eager.imitation_step(network, RATE), make_batch)


def test_ppo_draws_as_the_framework_does(ppo):
    trainer, model, rng = policyport.load_trainer(ppo.bundle), ppo.original, np.random.default_rng(0)
    weights, obs = trainer.initial()[0], floats(rng, 6)[0]
    acted = [trainer.act(weights, obs, rng=rng) for _ in range(2000)]
    found = {name: np.stack([x[name] for x in acted]) for name in acted[0]}
    seen = torch.tensor(model.get_env().normalize_obs(np.tile(obs, (len(acted), 1))))
    with torch.no_grad():
        value, log_prob, _ = model.policy.evaluate_actions(seen, torch.tensor(found["sample"]))
        normal = model.policy.get_distribution(seen[:1]).distribution
    np.testing.assert_allclose(found["log_prob"], log_prob, atol=1e-4)
    np.testing.assert_allclose(found["value"], value.flatten(), atol=1e-5)
    np.testing.assert_allclose(found["sample"].mean(axis=0), normal.loc[0], atol=0.1)
    np.testing.assert_allclose(found["sample"].std(axis=0), normal.scale[0], rtol=0.1)
    space = model.action_space
    np.testing.assert_array_equal(found["action"], np.clip(found["sample"], space.low, space.high))
    np.testing.assert_allclose(trainer.act(weights, obs)["sample"], normal.loc[0], atol=1e-5)


def test_discrete_draws_follow_the_logits(masked):
    trainer, rng, mask = policyport.load_trainer(masked.bundle), np.random.default_rng(0), [1, 0, 1, 1, 1]
    weights, obs = trainer.initial()[0], floats(rng, 6)[0]
    firsts = [trainer.act(weights, obs, action_mask=mask, rng=rng)["action"][0] for _ in range(2000)]
    theirs = masked.original.policy.get_distribution(torch.tensor(obs[None]), np.array(mask, bool))
    shares = np.bincount(firsts, minlength=3) / len(firsts)
    np.testing.assert_allclose(shares, theirs.distributions[0].probs[0].detach(), atol=0.04)


@pytest.mark.parametrize("target", AVAILABLE)
@pytest.mark.parametrize(
    ("name", "poison"), [("obs", math.nan), ("next_obs", math.inf), ("reward", -math.inf), ("obs", 1e36)]
)
def test_a_step_that_is_not_finite_changes_nothing_and_says_so(dqn, target, name, poison):
    trainer, batch = policyport.load_trainer(dqn.bundle, target), transitions(np.random.default_rng(0))
    weights, optimizer, _ = trainer.train(*trainer.initial(), batch, RATE)
    batch[name][3] = poison
    with pytest.warns(RuntimeWarning, match="skipped"):
        *state, loss = trainer.train(weights, optimizer, batch, RATE)
    assert math.isnan(loss)
    assert [x.tobytes() for x in state] == [weights.tobytes(), optimizer.tobytes()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((8, 4))}, r"obs must hold numbers of shape \(64, 4\)"),
        ({"done": np.zeros(ROWS)}, "A batch is a dict of obs, action, reward, discount, next_obs"),
        ({"action": np.full(ROWS, 0.5)}, "whole numbers"),
        ({"action": np.full(ROWS, 2)}, "a choice that the action space lacks"),
    ],
)
def test_a_wrong_batch_is_refused(dqn, change, message):
    trainer = policyport.load_trainer(dqn.bundle)
    with pytest.raises(policyport.InputError, match=message):
        trainer.train(*trainer.initial(), transitions(np.random.default_rng(0)) | change, RATE)
