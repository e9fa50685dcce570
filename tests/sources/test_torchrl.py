"""TorchRL's modules and transforms, against what a Gymnasium environment receives in a rollout."""

import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModuleBase
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl import envs, modules
from torchrl.data import Bounded, OneHot

import policyport
from policyport import InputError
from tests.support import AVAILABLE, CHOSEN, assert_same_action, names_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TARGETS = [target for target in CHOSEN if target in AVAILABLE]
OBS = ["observation"]
VECTOR, TORQUE, THREE = spaces.Box(-3, 3, (4,)), spaces.Box(-2, 1, (2,)), spaces.Discrete(3)


class Recorder(gymnasium.Env):
    """Gives random observations, and keeps each with the action that answered it."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.steps = observation_space, action_space, []
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.steps.append((self.time, self.last, action))
        self.time += 1
        return self._observe(), 1.0, self.time == 8, False, {}

    def _observe(self):
        self.last = self.observation_space.sample()
        if isinstance(self.last, dict) and "action_mask" in self.last:
            self.last["action_mask"][self.time % 3] = 1
        return self.last


def environment(*transforms, observes=VECTOR, takes=TORQUE, **options):
    base = envs.GymWrapper(Recorder(observes, takes), **options)
    return envs.TransformedEnv(base, envs.Compose(*transforms))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def net(inputs, outputs, *after):
    layers = nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs), *after)
    for weight in layers.parameters():
        nn.init.normal_(weight, std=0.6)
    return layers


def plain(inputs, outputs=2, keys=OBS):
    return Module(net(inputs, outputs), keys, ["action"])


def gaussian(kind=modules.TanhNormal, inputs=4, **options):
    parameters = Module(net(inputs, 4, NormalParamExtractor()), OBS, ["loc", "scale"])
    return modules.ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=kind, **options)


def squashed(**options):
    return gaussian(distribution_kwargs={"low": -2 * torch.ones(2), "high": torch.ones(2)}, **options)


def categorical(kind=modules.OneHotCategorical, keys=("logits",), **options):
    keys = keys if isinstance(keys, dict) else list(keys)
    logits = Module(net(4, 3), OBS, ["logits"])
    return modules.ProbabilisticActor(logits, keys, distribution_class=kind, **options)


def q_actor(inputs=4, **options):
    return modules.QValueActor(net(inputs, 3), in_keys=OBS, spec=OneHot(3), **options)


def recurrent(kind):
    memory = kind(input_size=4, hidden_size=6, num_layers=2, in_key="observation", out_key="features")
    return Sequence(memory, plain(6, keys=["features"])), environment(
        envs.InitTracker(), memory.make_tensordict_primer()
    )


def own_memory():
    mix = Module(
        lambda obs, trail: (obs + trail / 2,) * 2, ["observation", "trail"], ["x", ("next", "trail")]
    )
    primer = envs.TensorDictPrimer({"trail": Bounded(-9, 9, (4,))}, default_value=1.0)
    return Sequence(mix, plain(4, keys=["x"])), environment(primer)


def running(kind, **options):
    env = environment(kind(in_keys=["observation", "reward"], decay=0.99, **options))
    env.rollout(30, break_when_any_done=False)
    env.transform[0].freeze()
    return plain(4), env


def distributional():
    values = net(4, 15, nn.Unflatten(-1, (5, 3)))
    return modules.DistributionalQValueActor(values, torch.linspace(-2, 3, 5), in_keys=OBS, spec=OneHot(3))


def pixels():
    steps = [envs.ToTensorImage(), envs.GrayScale()]
    steps.append(envs.CatFrames(2, dim=-3, in_keys=["pixels"]))
    image = spaces.Dict(pixels=spaces.Box(0, 255, (6, 6, 3), np.uint8), speed=VECTOR)
    layers = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten(-3), net(32, 2))
    return Module(layers, ["pixels"], ["action"]), environment(*steps, observes=image)


class Halve(envs.Transform):
    def __init__(self):
        super().__init__(in_keys=OBS, out_keys=OBS, in_keys_inv=["action"], out_keys_inv=["action"])

    def _apply_transform(self, obs):
        return obs / 2

    def _inv_apply_transform(self, action):
        return action.tanh() - 0.5

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


class ForgetsReset(Halve):
    def _reset(self, tensordict, tensordict_reset):
        return tensordict_reset


class AddsReward(Halve):
    def _call(self, data):
        return data.set("observation", data["observation"] + data.get("reward", 0))


def norm(**options):
    return envs.ObservationNorm(torch.randn(4), torch.rand(4) + 0.5, in_keys=OBS, **options)


def counted():
    add = Module(lambda obs, count: obs + count / 4, ["observation", "step_count"], ["timed"])
    return Sequence(add, plain(4, keys=["timed"])), environment(envs.StepCounter(100))


def masked(policy):
    observes = spaces.Dict(observation=VECTOR, action_mask=spaces.MultiBinary(3))
    cast = envs.DTypeCastTransform(torch.int8, torch.bool, in_keys=["action_mask"], in_keys_inv=[])
    return policy, environment(cast, observes=observes, takes=THREE)


def composite():
    keys = [("params", "push", "loc"), ("params", "push", "scale"), ("params", "gear", "logits")]
    parameters = Sequence(
        Module(net(4, 4, NormalParamExtractor()), OBS, keys[:2]), Module(net(4, 3), OBS, keys[2:])
    )
    kinds = {"push": modules.TanhNormal, "gear": modules.OneHotCategorical}
    options = {"distribution_map": kinds}
    policy = modules.ProbabilisticActor(
        parameters,
        ["params"],
        list(kinds),
        distribution_class=CompositeDistribution,
        distribution_kwargs=options,
    )
    return policy, environment(takes=spaces.Dict(gear=THREE, push=spaces.Box(-1, 1, (2,))))


CASES = {
    "tanh-normal": lambda: (
        squashed(return_log_prob=True),
        environment(
            norm(),
            envs.DoubleToFloat(),
            envs.StepCounter(),
            envs.RewardSum(),
            envs.RewardScaling(0, 2),
            observes=spaces.Box(-3, 3, (4,), np.float64),
        ),
    ),
    "standard-normal": lambda: (gaussian(modules.IndependentNormal), environment(norm(standard_normal=True))),
    "truncated-normal": lambda: (
        gaussian(modules.TruncatedNormal, distribution_kwargs={"tanh_loc": True, "upscale": 0.9}),
        environment(),
    ),
    "agents": lambda: (
        Module(
            modules.MultiAgentMLP(4, 2, 3, centralized=False, share_params=False, num_cells=[8]),
            OBS,
            ["action"],
        ),
        environment(observes=spaces.Box(-3, 3, (3, 4)), takes=spaces.Box(-1, 1, (3, 2))),
    ),
    "safe": lambda: (modules.Actor(net(4, 2), spec=Bounded(-1, 0.5, (2,)), safe=True), environment()),
    "tanh-module": lambda: (
        Sequence(plain(4), modules.TanhModule(["action"], low=-2, high=1)),
        environment(),
    ),
    "one-hot": lambda: (categorical(), environment(takes=THREE)),
    "index": lambda: (
        categorical(torch.distributions.Categorical),
        environment(takes=THREE, categorical_action_encoding=True),
    ),
    "q-values": lambda: (
        Sequence(q_actor(5), modules.EGreedyModule(OneHot(3))),
        environment(
            envs.DTypeCastTransform(torch.long, torch.float, OBS, in_keys_inv=[]),
            observes=spaces.Discrete(5),
            takes=THREE,
        ),
    ),
    "distributional": lambda: (distributional(), environment(takes=THREE)),
    "branches": lambda: (
        Sequence(
            Module(net(4, 5), OBS, ["action_value"]), modules.QValueModule("mult_one_hot", var_nums=[3, 2])
        ),
        environment(takes=spaces.MultiDiscrete([3, 2])),
    ),
    "masked-q": lambda: masked(q_actor(action_mask_key="action_mask")),
    "masked-logits": lambda: masked(
        categorical(modules.MaskedOneHotCategorical, {"logits": "logits", "mask": "action_mask"})
    ),
    "composite": composite,
    "lstm": lambda: recurrent(modules.LSTMModule),
    "gru": lambda: recurrent(modules.GRUModule),
    "own-memory": own_memory,
    "frames": lambda: (plain(12), environment(norm(), envs.CatFrames(3, dim=-1, in_keys=OBS))),
    "padded-frames": lambda: (
        plain(8),
        environment(envs.CatFrames(2, dim=-1, in_keys=OBS, padding="constant", padding_value=1)),
    ),
    "pixels": pixels,
    "joined": lambda: (
        plain(6),
        environment(
            envs.CatTensors(["a", "b"], "observation"),
            envs.ClipTransform(OBS, low=-1, high=1),
            observes=spaces.Dict(a=VECTOR, b=TORQUE),
        ),
    ),
    "renamed": lambda: (
        plain(4, keys=["x"]),
        environment(envs.RenameTransform(OBS, ["x"]), envs.SelectTransform("x")),
    ),
    "vec-norm": lambda: running(envs.VecNorm, new_api=False),
    "vec-norm-2": lambda: running(envs.VecNormV2),
    "own-transform": lambda: (plain(4), environment(Halve(), norm())),
    "scaled-actions": lambda: (gaussian(), environment(envs.ActionScaling())),
    "discretised-actions": lambda: (
        modules.QValueActor(net(4, 6, nn.Unflatten(-1, (2, 3))), in_keys=OBS, action_space="categorical"),
        environment(envs.ActionDiscretizer(3)),
    ),
    "step-count": counted,
}


def assert_acts_like(bundle, policy, env):
    steps = env.base_env._env.steps
    steps.clear()
    with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC):
        env.rollout(20, policy, break_when_any_done=False)
    assert len(steps) == 20
    for target in TARGETS:
        exported = policyport.load(bundle, target)
        for time, observation, action in steps:
            if time == 0:
                exported.reset()
            assert_same_action(exported.act(observation), action)


@pytest.mark.parametrize("name", CASES)
def test_the_export_acts_as_a_rollout_does(name, tmp_path):
    policy, env = CASES[name]()
    policyport.export(policy, tmp_path, env=env, to=TARGETS, episodes=1)
    assert_acts_like(tmp_path, policy, env)


@pytest.mark.parametrize(
    ("policy", "outputs"),
    [
        (lambda: categorical(return_log_prob=True), ["logits", "log_prob"]),
        (lambda: Sequence(q_actor(), modules.EGreedyModule(OneHot(3), eps_init=0.4)), ["q_values"]),
        (
            lambda: Sequence(
                Module(net(4, 2, nn.Tanh()), OBS, ["action"]),
                modules.AdditiveGaussianModule(Bounded(-1, 1, (2,))),
            ),
            [],
        ),
        (lambda: Sequence(squashed(), modules.ValueOperator(net(4, 1), OBS)), ["value", "log_prob"]),
    ],
)
def test_sampling_and_extra_outputs(policy, outputs, tmp_path):
    report = policyport.export(policy(), tmp_path, sample=True, outputs=outputs, to=TARGETS)
    assert "distribution" in [check.name for check in report.checks]
    assert names_of(tmp_path, "outputs") == ["action", *outputs]


def test_weights_go_into_a_copy_and_a_gymnasium_id_serves_as_env(tmp_path):
    trained, fresh = (modules.QValueActor(net(4, 2), in_keys=OBS, spec=OneHot(2)) for _ in range(2))
    before = fresh.module[0].module[0].weight.clone()
    torch.save({"model": trained.state_dict()}, tmp_path / "weights.pt")
    policyport.export(
        fresh, tmp_path / "out", weights=tmp_path / "weights.pt", env="CartPole-v1", episodes=1, to=TARGETS
    )
    assert_acts_like(tmp_path / "out", trained, environment(takes=spaces.Discrete(2)))
    assert torch.equal(fresh.module[0].module[0].weight, before)


def test_a_pickled_recurrent_policy_needs_only_trust(tmp_path):
    policy, env = recurrent(modules.GRUModule)
    torch.save(policy, file := tmp_path / "policy.pt")
    assert "--trust" in policyport.inspect(file)["holds"]
    with pytest.raises(InputError, match="--trust"):
        policyport.export(file, tmp_path / "out")
    policyport.export(file, tmp_path / "out", trust=True, to=TARGETS)
    assert_acts_like(tmp_path / "out", policy, env)


def test_an_example_gives_several_keys(tmp_path):
    policy = Module(modules.MLP(6, 2, num_cells=[8]), ["a", ("arm", "b")], ["action"])
    example = TensorDict({"a": torch.randn(4), ("arm", "b"): torch.randn(2)})
    policyport.export(policy, tmp_path, example=example)
    action = policyport.load(tmp_path).act(example.numpy())
    assert_same_action(action, policy(example)["action"].detach().numpy())


def test_running_statistics_stay_as_they_were_and_frame_skipping_is_left_to_the_user(tmp_path):
    steps = envs.Compose(envs.FrameSkipTransform(2), envs.VecNormV2(OBS), envs.StepCounter())
    env = envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), steps)
    env.rollout(20)
    before = steps[1].loc.clone()
    report = policyport.export(plain(3, 1), tmp_path, env=env, episodes=1)
    assert (steps[1].loc == before).all() and not steps[1].frozen
    assert report.left_to_user == ["repeating each action for 2 frames"]
    assert policyport.verify(tmp_path, env=env, episodes=1).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"env": environment(envs.TimeMaxPool(OBS, T=3))}, "TimeMaxPool cannot be built in"),
        (lambda: {"env": environment(AddsReward())}, "AddsReward cannot be built in"),
        (lambda: {"env": environment(ForgetsReset())}, "ForgetsReset cannot be built in"),
        (
            lambda: {"env": environment(envs.ObservationNorm(in_keys=OBS))},
            "ObservationNorm cannot be built in",
        ),
        (lambda: {"env": environment(envs.VecNormV2(OBS))}, "VecNormV2 cannot be built in"),
        (lambda: {"env": environment(norm()), "normalizer": False}, "transforms normalise"),
        (lambda: {"env": envs.SerialEnv(2, environment)}, "batch of environments"),
        (lambda: {"env": environment(takes=spaces.Box(-1, 1, (3,)))}, "does not write action as"),
        (lambda: {"obs_shape": (5,)}, "reads observation, fails on"),
        (lambda: {"example": {"other": np.zeros(4, "f4")}}, "reads observation, but"),
        (lambda: {"settings": {"action": "loc"}}, "action=loc names nothing"),
        (lambda: {"head": "argmax"}, "--head does not apply"),
    ],
)
def test_refusals(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        policyport.export(plain(4), tmp_path, **options())


def test_memory_that_nothing_starts_is_refused(tmp_path):
    with pytest.raises(InputError, match="remembers trail"):
        policyport.export(own_memory()[0], tmp_path, obs_shape=(4,))


def test_an_environment_without_a_primer_is_refused(tmp_path):
    with pytest.raises(policyport.InputError, match=r"no primer.*make_tensordict_primer"):
        policyport.export(recurrent(modules.GRUModule)[0], tmp_path, env=environment(envs.InitTracker()))


def test_transforms_are_not_dropped_for_another_source(tmp_path):
    with pytest.raises(InputError, match="only for a TensorDictModule"):
        policyport.export(net(4, 2), tmp_path, env=environment(norm()))


def test_weights_of_another_network_are_refused(tmp_path):
    torch.save(plain(5).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="does not fit"):
        policyport.export(plain(4), tmp_path / "out", weights=tmp_path / "weights.pt")


def test_a_pickle_names_the_extra_that_it_needs(tmp_path, monkeypatch):
    torch.save(q_actor(), tmp_path / "policy.pt")
    monkeypatch.setitem(sys.modules, "torchrl", None)
    with pytest.raises(InputError, match=r"\[torchrl\]"):
        policyport.export(tmp_path / "policy.pt", tmp_path / "out", trust=True)


def test_all_wrappers_lists_what_drives_the_environment_and_refuses_hidden_ones(tmp_path):
    report = policyport.export(plain(4), tmp_path, env=environment(envs.FrameSkipTransform(2)))
    assert report.left_to_user == ["repeating each action for 2 frames"]
    hidden = envs.GymWrapper(gymnasium.wrappers.RescaleObservation(Recorder(VECTOR, TORQUE), 0, 1))
    with pytest.raises(InputError, match="RescaleObservation cannot be reached"):
        policyport.export(plain(4), tmp_path, env=hidden)


class Drone(TensorDictModuleBase):
    """It sets no keys, and was written for batches."""

    def __init__(self):
        super().__init__()
        self.actor = Module(nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), net(8, 2)), OBS, ["thrust"])

    def __call__(self, data):
        self.actor(data)
        data["agents", "action"] = 2 * data["thrust"].tanh()
        return data


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_actor_for_batches_that_sets_no_keys(is_nested, tmp_path):
    policy, scan = Drone(), torch.rand(1, 4, 4)
    observation = {"observation": scan.numpy()} if is_nested else scan.numpy()
    policyport.export(policy, tmp_path, example=observation)
    expected = policy(TensorDict({"observation": scan[None]}, [1]))["agents", "action"]
    assert_same_action(policyport.load(tmp_path).act(observation), expected[0].detach().numpy())


def test_a_key_that_nothing_names_is_asked_for(tmp_path):
    policy = Drone()
    policy.actor = nn.Linear(4, 2)
    with pytest.raises(InputError, match="sets no in_keys"):
        policyport.export(policy, tmp_path, obs_shape=(4,))


@pytest.mark.parametrize("layers", [lambda: net(4, 2, nn.Softmax(0)), lambda: nn.Unflatten(0, (2, 2))])
def test_an_actor_that_takes_the_batch_for_its_own_axis_is_refused(layers, tmp_path):
    with pytest.raises(InputError, match="only on a TensorDict without a batch axis"):
        policyport.export(Module(layers(), OBS, ["action"]), tmp_path, obs_shape=(4,))
