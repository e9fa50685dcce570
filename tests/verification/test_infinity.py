"""Infinity is a legal reading where the space allows it and the policy makes a finite action of it."""

import gymnasium
import numpy as np
import pytest
import torch

import policyport
from tests.policies.formulas import Formula, Walk, assert_acts_like
from tests.policies.modules import mlp
from tests.support import AVAILABLE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TARGETS = [target for target in AVAILABLE if target != "savedmodel"]
INF = np.inf


class Lidar(Walk):
    """Six ranges, of which the far ones read infinity, and two speeds."""

    def __init__(self):
        space = gymnasium.spaces.Box(np.float32([0] * 6 + [-INF] * 2), INF)
        super().__init__(space, gymnasium.spaces.Discrete(3))

    def reset(self, seed=None, options=None):
        return self._read(super().reset(seed)[0]), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return self._read(obs), *rest

    def _read(self, obs):
        return np.where((obs > 1) & (np.arange(8) < 6), INF, obs)


DRIVER = Formula(
    lambda x, net: net(torch.cat([x[:, :6].clamp(max=2) - 1, 3 * x[:, 6:]], 1)),
    mlp(8, 16, 16, 3, activation=torch.nn.ReLU),
)


def _choose(obs):
    return int(DRIVER(torch.tensor(obs)[None]).argmax())


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Most targets are added later, when only the bundle is left to show what the original does."""
    out, trace = tmp_path_factory.mktemp("driver"), tmp_path_factory.mktemp("recorded") / "trace.npz"
    policyport.record(_choose, Lidar, trace)
    assert np.isinf(np.load(trace)["obs"]).any()
    policyport.export(DRIVER, out, env=Lidar, trace=trace, head="argmax")
    policyport.export(out, out, to=TARGETS)
    assert policyport.verify(out, trace=trace, env=Lidar).passed
    return out


@pytest.mark.parametrize("target", TARGETS)
def test_a_range_that_the_policy_clamps_may_be_infinite(driver, target):
    rows = np.float32([[INF] * 6 + [1, -1], [0, INF, 0, 0, INF, 1, -2, 2], [INF, 0, 0, 0, 0, 0, 3, 3]])
    policy, expected = policyport.load(driver, target), list(map(_choose, rows))
    assert [policy.act(row) for row in rows] == policy.predict(rows)[0].tolist() == expected


@pytest.mark.parametrize("target", TARGETS)
def test_an_argmax_does_not_hide_an_infinity_that_became_nan(driver, target):
    obs = np.float32([1] * 7 + [INF])
    assert DRIVER(torch.tensor(obs)[None]).isnan().all()
    with pytest.raises(policyport.InputError, match=r"infinity|not be finite"):
        policyport.load(driver, target).act(obs)


def test_infinity_outside_the_space_is_refused(driver, tmp_path):
    obs = np.float32([-INF] + [1] * 7)
    with pytest.raises(policyport.InputError, match="outside its space"):
        policyport.load(driver).act(obs)
    np.savez(tmp_path / "trace.npz", obs=[obs], action=[_choose(obs)], episode_start=[True])
    with pytest.raises(policyport.InputError, match="outside its space"):
        policyport.verify(driver, trace=tmp_path / "trace.npz")


def test_one_infinity_may_saturate_a_layer_where_two_give_nan(tmp_path):
    network = mlp(4, 16, 2, activation=torch.nn.Tanh)
    policyport.export(network, tmp_path, obs_shape=(4,), to=TARGETS)
    assert_acts_like(tmp_path, network, np.float32([[INF, 0, 1, 2], [0, 1, 2, -INF]]))
    for target in TARGETS:
        with pytest.raises(policyport.InputError, match=r"infinity|not be finite"):
            policyport.load(tmp_path, target).act([INF, INF, 0, 0])


class Integrator(torch.nn.Module):
    def forward(self, obs, state):
        return (state + obs).tanh(), state + obs


def test_a_step_whose_next_state_is_not_finite_is_not_taken(tmp_path):
    policyport.export(Integrator(), tmp_path, obs_shape=(1,), example_state=torch.zeros(1), to=TARGETS)
    for target in TARGETS:
        policy = policyport.load(tmp_path, target)
        policy.act([0.5])
        with pytest.raises(policyport.InputError, match=r"infinity|not be finite"):
            policy.act([INF])
        assert policy.act([0.25]) == pytest.approx(np.tanh(0.75), abs=1e-5)


def test_a_file_without_its_report_takes_no_infinity(tmp_path):
    policyport.export(torch.nn.Linear(2, 3), tmp_path / "out", obs_shape=(2,), head="argmax")
    (tmp_path / "out/policy.onnx").rename(tmp_path / "policy.onnx")
    with pytest.raises(policyport.InputError, match="holds infinity in element 1"):
        policyport.load(tmp_path / "policy.onnx").act([0, np.inf])


@pytest.mark.parametrize("witness", ["env", "trace"])
def test_an_original_that_makes_nan_of_real_readings_is_refused(witness, tmp_path):
    network, trace = mlp(8, 16, 16, 3, activation=torch.nn.ReLU), tmp_path / "trace.npz"
    policyport.record(lambda obs: int(network(torch.tensor(obs)).argmax()), Lidar, trace)
    given = {"env": Lidar} if witness == "env" else {"trace": trace}
    with pytest.raises(
        policyport.InputError, match="hold infinity, which the original policy turns into NaN"
    ):
        policyport.export(network, tmp_path / "out", head="argmax", **given)


def test_training_takes_the_infinities_that_the_policy_clamps(tmp_path):
    policyport.export(DRIVER, tmp_path, env=Lidar, episodes=1, head="argmax", train="dqn", to=TARGETS)
    for target in TARGETS:
        trainer = policyport.load_trainer(tmp_path, target)
        rows = trainer.description["batch"]
        obs = np.random.default_rng(0).uniform(0, 2, (rows, 8)).astype(np.float32)

        def loss(name, element, reading, obs=obs, rows=rows, trainer=trainer):
            batch = {"obs": obs.copy(), "next_obs": obs.copy(), "action": np.ones(rows, int)}
            batch[name][0, element] = reading
            batch |= {"reward": np.ones(rows), "discount": np.full(rows, 0.9)}
            return trainer.train(*trainer.initial(), batch, 1e-3)[2]

        for name in ("obs", "next_obs"):
            assert loss(name, 0, INF) == loss(name, 0, 2)
            with pytest.warns(RuntimeWarning, match="skipped"):
                assert np.isnan([loss(name, 0, np.nan), loss(name, 7, INF)]).all()
        with pytest.raises(policyport.InputError, match=r"infinity|not be finite"):
            trainer.act(trainer.initial()[0], np.float32([1] * 7 + [INF]))
