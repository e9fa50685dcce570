"""RLlib. The expected actions are those that its own runners send to an environment."""

import base64
import collections
import io
import itertools
import pickle
import shutil
import zlib

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import policyport
from policyport import InputError
from tests.support import AVAILABLE, CHOSEN, assert_same_action, codes_of, names_of, open_facts

ray = pytest.importorskip("ray")
pytest.importorskip("tensorflow")  # first, or RLlib turns its eager execution off for every other test
pytest.importorskip("ray.rllib")

from ray.rllib.algorithms import appo, bc, dqn, impala, ppo, sac  # noqa: E402
from ray.rllib.connectors.env_to_module import (  # noqa: E402
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.core.rl_module.rl_module import RLModuleConfig, RLModuleSpec  # noqa: E402
from ray.rllib.core.rl_module.torch import TorchRLModule  # noqa: E402
from ray.rllib.env.multi_agent_env import MultiAgentEnv  # noqa: E402
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EPISODE = 6
STEPS, TEAM_STEPS = [], collections.defaultdict(list)  # what the environments below have noted
VECTOR = Box(-4, 9, (3,))
BOUNDED = Box(np.float32([-3, 0]), np.float32([1, 10]))
NESTED = Dict({"b": Tuple([VECTOR, Discrete(3)]), "a": MultiDiscrete([2, 3]), "c": MultiBinary(2)})
SMALL = {"fcnet_hiddens": [8], "head_fcnet_hiddens": [6], "lstm_cell_size": 5}


@pytest.fixture(scope="module", autouse=True)
def no_cluster(tmp_path_factory):
    """An Algorithm with only local workers needs Ray for no more than this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "init", lambda *_, **__: pytest.fail("A Ray cluster was about to start"))
        patch.setattr(
            dqn.DQN, "_create_local_replay_buffer_if_necessary", lambda *_: None
        )  # fails on the old stack
        patch.setattr(ray, "put", lambda value, **_: value)
        patch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
        patch.setattr(
            "ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path_factory.mktemp("logs"))
        )
        yield


class Recorder(gymnasium.Env):
    """Notes whether each step starts an episode, its observation, and the action that came for it."""

    def __init__(self, config):
        self.observation_space, self.action_space = config["spaces"]
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.time, self.obs = 0, self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        STEPS.append((self.time == 0, self.obs, action))
        self.time, self.obs = self.time + 1, self.observation_space.sample()
        return self.obs, 0.0, self.time == EPISODE, False, {}


class Team(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["left", "right", "judge"]
        self.observation_spaces = {"left": VECTOR, "right": Box(20, 30, (3,)), "judge": VECTOR}
        self.action_spaces = {"left": BOUNDED, "right": BOUNDED, "judge": Discrete(9)}
        for seed, space in enumerate(self.observation_spaces.values()):
            space.seed(seed)

    def observe(self):
        self.obs = {agent: space.sample() for agent, space in self.observation_spaces.items()}
        return dict(self.obs)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, actions):
        for agent, action in actions.items():
            TEAM_STEPS[agent].append((self.time == 0, self.obs[agent], action))
        self.time += 1
        ends = {"__all__": self.time == EPISODE}
        return self.observe(), dict.fromkeys(self.agents, 0.0), ends, {"__all__": False}, {}


def configured(kind, observations=VECTOR, actions=BOUNDED, connectors=(), model=None, **settings):
    config = kind().environment(Recorder, env_config={"spaces": (observations, actions)})
    config.update_from_dict(
        {"num_env_runners": 0, "num_learners": 0, "disable_env_checking": True, **settings}
    )
    if connectors:
        config.env_runners(env_to_module_connector=lambda *_: [make() for make in connectors])
    return config.rl_module(model_config=SMALL | (model or {}))


def perturb(network):
    torch.manual_seed(0)
    for weight in network.parameters():
        weight.data.normal_(0, 1.2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.05)


def played(runner):
    """Let the filter see some observations, freeze it, and record deterministic episodes."""
    runner.sample(num_episodes=3, explore=False)
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    STEPS.clear()
    TEAM_STEPS.clear()
    runner.sample(num_episodes=3, explore=False)
    return list(STEPS)


def trained(config, folder):
    algorithm = config.build_algo()
    for module in algorithm.learner_group._learner.module.values():
        perturb(module)
    weights = algorithm.learner_group._learner.module.get_state(inference_only=True)
    module = algorithm.env_runner.module
    module.set_state(weights if config.is_multi_agent else weights["default_policy"])
    steps = played(algorithm.env_runner)
    algorithm.save_to_path(folder)
    return algorithm, steps


def old(kind, folder, observations=VECTOR, actions=BOUNDED, model=None, **settings):
    config = kind().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.environment(Recorder, env_config={"spaces": (observations, actions)}, disable_env_checking=True)
    config.training(model={"fcnet_hiddens": [8], "lstm_cell_size": 5, **(model or {})})
    sampling = {"explore": False, "batch_mode": "complete_episodes", "rollout_fragment_length": 3 * EPISODE}
    config.update_from_dict({"num_env_runners": 0, **sampling, **settings})
    algorithm = config.build_algo()
    policy = algorithm.get_policy()
    perturb(policy.model)
    algorithm.env_runner.sample()
    policy.agent_connectors.in_eval()
    STEPS.clear()
    algorithm.env_runner.sample()
    folder.mkdir()
    algorithm.save_checkpoint(str(folder))
    return algorithm, list(itertools.dropwhile(lambda step: not step[0], STEPS))


def assert_exports(source, steps, out, targets=("onnx",), **options):
    report = policyport.export(source, out, to=targets, **options)
    assert len({repr(action) for _, _, action in steps}) > 1
    for target in targets:
        policy = policyport.load(out, target)
        for starts, obs, action in steps:
            if starts:
                policy.reset()
            assert_same_action(policy.act(obs), action)
    return report


@pytest.fixture(scope="module")
def filtered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rllib")
    return folder, *trained(configured(ppo.PPOConfig, connectors=[MeanStdFilter]), folder)


@pytest.fixture(scope="module")
def old_filtered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rllib") / "old"
    return folder, *old(ppo.PPOConfig, folder, observation_filter="MeanStdFilter")


def test_a_checkpoint_with_its_filter_and_unsquashing(filtered, tmp_path):
    folder, _, steps = filtered
    assert not assert_exports(folder, steps, tmp_path).warnings
    assert policyport.inspect(folder)["modules"] == "default_policy"


def test_a_live_algorithm_its_runner_and_its_modules_folder(filtered, tmp_path):
    folder, algorithm, steps = filtered
    inner = folder / "learner_group/learner/rl_module/default_policy"
    for index, source in enumerate((algorithm, algorithm.env_runner, inner)):
        assert_exports(source, steps, tmp_path / str(index))


def test_training_on_the_device(filtered, tmp_path):
    report = policyport.export(filtered[0], tmp_path, train="ppo")
    assert "training step" in [check.name for check in report.checks]


NEW = {
    "appo lstm": (
        appo.APPOConfig,
        {
            "model": {"use_lstm": True},
            "normalize_actions": False,
            "clip_actions": True,
            "actions": Box(-0.2, 0.3, (2,)),
        },
    ),
    "impala": (
        impala.IMPALAConfig,
        {
            "actions": MultiDiscrete([3, 2]),
            "observations": NESTED,
            "connectors": [FlattenObservations, MeanStdFilter],
        },
    ),
    "dueling dqn": (dqn.DQNConfig, {"actions": Discrete(7), "observations": Box(-3, 3, (5,))}),
    "distributional dqn": (dqn.DQNConfig, {"actions": Discrete(5), "dueling": False, "num_atoms": 4}),
    "sac": (sac.SACConfig, {"connectors": [lambda: MeanStdFilter(de_mean_to_zero=False, clip_by_value=1.0)]}),
    "nested actions": (
        ppo.PPOConfig,
        {
            "actions": Dict({"move": BOUNDED, "fire": Discrete(3), "free": Box(-np.inf, np.inf, (1,))}),
            "observations": NESTED,
            "connectors": [lambda: FlattenObservations(NESTED, keys_to_remove=["c"])],
        },
    ),
    "images": (
        ppo.PPOConfig,
        {"observations": Box(-1, 1, (8, 8, 2)), "model": {"conv_filters": [[3, 3, 2], [4, 2, 1, "valid"]]}},
    ),
}


@pytest.mark.parametrize("name", NEW)
def test_the_new_stack(name, tmp_path):
    kind, settings = NEW[name]
    _, steps = trained(configured(kind, **settings), tmp_path / "run")
    targets = [target for target in CHOSEN if target in AVAILABLE and target != "savedmodel"]
    report = assert_exports(tmp_path / "run", steps, tmp_path / "out", targets)
    assert ("mean-without-tanh" in codes_of(report)) == (name == "sac")


@pytest.mark.parametrize(
    ("kind", "actions", "outputs"),
    [
        (ppo.PPOConfig, Discrete(3), ["logits", "value", "log_prob"]),
        (sac.SACConfig, BOUNDED, []),
        (dqn.DQNConfig, Discrete(3), ["q_values"]),
    ],
)
def test_sampling_and_extra_outputs(kind, actions, outputs, tmp_path):
    trained(configured(kind, actions=actions), tmp_path / "run")
    report = policyport.export(tmp_path / "run", tmp_path / "out", sample=True, outputs=outputs)
    assert "distribution" in [check.name for check in report.checks]
    assert set(outputs) <= set(names_of(tmp_path / "out", "outputs"))


@pytest.mark.parametrize("normalizes", [True, False])
def test_a_module_of_bc_alone(normalizes, tmp_path):
    runner = SingleAgentEnvRunner(config=configured(bc.BCConfig, normalize_actions=normalizes))
    perturb(runner.module)
    steps = played(runner)
    runner.module.save_to_path(tmp_path / "module")
    source = tmp_path / "module" if normalizes else runner.module
    usual = {"normalize_actions": "true", "clip_actions": "false", "normalizer": False}
    assert open_facts(source, tmp_path / "out") == usual
    assert_exports(source, steps, tmp_path / "out", settings=usual | {"normalize_actions": normalizes})


def test_without_a_runner_the_config_tells_about_actions(tmp_path):
    _, steps = trained(configured(ppo.PPOConfig, normalize_actions=False), tmp_path / "run")
    shutil.rmtree(tmp_path / "run/env_runner")
    assert not assert_exports(tmp_path / "run", steps, tmp_path / "out").warnings


def test_one_module_of_several(tmp_path):
    config = configured(ppo.PPOConfig, connectors=[lambda: MeanStdFilter(multi_agent=True)]).environment(Team)
    config.multi_agent(
        policies={"player", "referee"},
        policy_mapping_fn=lambda agent, *_, **__: "referee" if agent == "judge" else "player",
    )
    trained(config, tmp_path / "run")
    for settings, message in (
        ({}, "Choose from: player, referee"),
        ({"module": "coach"}, "module=coach names nothing"),
        ({"module": "player"}, "--set agent="),
    ):
        with pytest.raises(InputError, match=message):
            policyport.export(tmp_path / "run", tmp_path / "out", settings=settings)
    for agent, settings in (
        ("judge", {"module": "referee"}),
        ("right", {"module": "player", "agent": "right"}),
    ):
        assert_exports(tmp_path / "run", TEAM_STEPS[agent], tmp_path / agent, settings=settings)


def test_a_module_of_ones_own_needs_trust(tmp_path):
    class Own(TorchRLModule):
        def setup(self):
            self.layer = torch.nn.Linear(3, 4)

        def _forward(self, batch, **kwargs):
            return {"action_dist_inputs": self.layer(batch["obs"].sin())}

    config = configured(ppo.PPOConfig).rl_module(rl_module_spec=RLModuleSpec(module_class=Own))
    runner = SingleAgentEnvRunner(config=config)
    steps = played(runner)
    runner.save_to_path(tmp_path / "run")
    with pytest.raises(InputError, match=r"the class Own.*--trust"):
        policyport.export(tmp_path / "run", tmp_path / "out")
    assert_exports(tmp_path / "run", steps, tmp_path / "out", trust=True)

    # Code as a Python without inline caches lays it out.
    file, code = tmp_path / "run/rl_module/class_and_ctor_args.pkl", Own._forward.__code__.co_code
    packed = b"".join(code[at : at + 2] for at in range(0, len(code), 2) if code[at])
    file.write_bytes(file.read_bytes().replace(code, packed.ljust(len(code), b"\x09")))
    with pytest.raises(InputError, match="must not run"):
        policyport.export(tmp_path / "run", tmp_path / "other", trust=True)


def test_the_old_stack_with_its_filter(old_filtered, tmp_path):
    folder, _, steps = old_filtered
    assert not assert_exports(folder, steps, tmp_path).warnings


def test_the_old_stack_live(old_filtered, tmp_path):
    _, algorithm, steps = old_filtered
    assert_exports(algorithm, steps, tmp_path / "algorithm")
    policy = algorithm.get_policy()
    before = policy.global_timestep, pickle.dumps(policy.get_weights()), policy.config["exploration_config"]
    policyport.export(policy, tmp_path / "policy", sample=True, outputs=["value", "log_prob"])
    assert before == (
        policy.global_timestep,
        pickle.dumps(policy.get_weights()),
        policy.config["exploration_config"],
    )


SMALL_SAC = {key: {"fcnet_hiddens": [8]} for key in ("policy_model_config", "q_model_config")}
OLD = {
    "appo lstm": (
        appo.APPOConfig,
        {
            "model": {"use_lstm": True},
            "normalize_actions": False,
            "clip_actions": True,
            "actions": Box(-0.2, 0.3, (2,)),
        },
    ),
    "impala": (
        impala.IMPALAConfig,
        {"observations": NESTED, "actions": MultiDiscrete([3, 2]), "observation_filter": "MeanStdFilter"},
    ),
    "dueling dqn": (
        dqn.DQNConfig,
        {
            "actions": Discrete(5),
            "hiddens": [6],
            "replay_buffer_config": {"type": "MultiAgentPrioritizedReplayBuffer"},
        },
    ),
    "sac": (
        sac.SACConfig,
        {**SMALL_SAC, "replay_buffer_config": {"type": "MultiAgentPrioritizedReplayBuffer"}},
    ),
    "bc": (bc.BCConfig, {"observations": Discrete(5), "actions": Tuple([BOUNDED, Discrete(3)])}),
}


@pytest.mark.parametrize("name", OLD)
def test_the_old_stack(name, tmp_path):
    kind, settings = OLD[name]
    _, steps = old(kind, tmp_path / "run", **settings)
    assert_exports(tmp_path / "run/policies/default_policy", steps, tmp_path / "out")


def edited(folder, tmp_path, name, change):
    """A copy of a checkpoint in which `change` has altered the content of one pickle."""
    (file,) = shutil.copytree(folder, tmp_path / "edited").glob(name)
    change(content := pickle.loads(file.read_bytes()))
    file.write_bytes(ray.cloudpickle.dumps(content))
    return tmp_path / "edited"


WEIGHTS = "learner_group/learner/rl_module/*/module_state.pkl"
INWARD = "env_runner/env_to_module_connector"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (WEIGHTS, lambda x: x.pop("pi.net.mlp.0.bias"), "lacks pi.net.mlp.0.bias"),
        (WEIGHTS, lambda x: x.update(gate=np.ones(2)), "no place for gate"),
        (WEIGHTS, lambda x: x["pi.net.mlp.0.bias"].fill(np.nan), "NaN"),
        (
            f"{INWARD}/MeanStdFilter/state.pkl",
            lambda x: x[None]["running_stats"][0].update(num_pushes=0),
            "no statistics",
        ),
        (
            f"{INWARD}/class*.pkl",
            lambda x: x["ctor_args_and_kwargs"][1]["connectors"].insert(0, (PrevActionsPrevRewards, (), {})),
            "PrevActionsPrevRewards cannot be built in",
        ),
    ],
)
def test_what_is_not_understood_is_named(filtered, name, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        policyport.export(edited(filtered[0], tmp_path, name, change), tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda top: next(top.glob(WEIGHTS)).write_bytes(b"\x80\x05\x95"), "damaged"),
        (lambda top: shutil.rmtree(top / "learner_group"), "holds no RLModule"),
        (lambda top: shutil.rmtree(top / INWARD / "MeanStdFilter"), "state.pkl does not exist"),
        (lambda top: shutil.rmtree(top / "env_runner"), "connectors of its own"),
        (lambda top: (x := next(top.glob(WEIGHTS))).rename(x.with_suffix(".msgpack")), "msgpack"),
    ],
)
def test_an_incomplete_checkpoint(filtered, damage, message, tmp_path):
    damage(shutil.copytree(filtered[0], tmp_path / "run"))
    with pytest.raises(InputError, match=message):
        policyport.export(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("has_one_config", [False, True])
def test_a_checkpoint_of_an_earlier_release(filtered, has_one_config, tmp_path):
    def as_one_config(saved):
        keywords = saved["ctor_args_and_kwargs"][1]
        model = {key.replace("head_", "post_"): x for key, x in keywords.pop("model_config").items()}
        config = RLModuleConfig.__new__(RLModuleConfig)
        vars(config).update(keywords, model_config_dict=model)
        saved["ctor_args_and_kwargs"] = (config,), {}

    constructor = WEIGHTS.replace("module_state", "class_and_ctor_args")
    top = edited(filtered[0], tmp_path, constructor, as_one_config if has_one_config else len)
    (weights,) = top.glob(WEIGHTS)
    assert_exports(weights.rename(weights.with_suffix(".pt")), filtered[2], tmp_path / "out")


@pytest.mark.parametrize("settings", [{"normalize_actions": False}, {"agent": "left"}])
def test_a_setting_that_does_not_apply(filtered, settings, tmp_path):
    with pytest.raises(InputError, match="does not apply"):
        policyport.export(filtered[0], tmp_path, settings=settings)


def test_a_normalizer_takes_the_place_of_the_filter(filtered, tmp_path):
    folder, algorithm, steps = filtered
    running = algorithm.env_runner._env_to_module.connectors[0]._filters[None]
    np.savez(tmp_path / "moved.npz", mean=running.running_stats.mean + 5, std=running.running_stats.std)
    moved = [(starts, obs + 5, action) for starts, obs, action in steps]
    assert_exports(folder, moved, tmp_path / "moved", normalizer=tmp_path / "moved.npz")
    by_hand = [(starts, running(obs, update=False), action) for starts, obs, action in steps]
    assert_exports(folder, by_hand, tmp_path / "without", normalizer=False)


@pytest.mark.parametrize(
    ("place", "message"),
    [("bounds", "damaged"), ("model", "--trust"), ("class", "--trust"), ("framework", "SavedModel")],
)
def test_the_old_stack_runs_no_code_without_trust(old_filtered, place, message, tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.save(array := io.BytesIO(), np.array([Marks()]))
    encoded = base64.b64encode(zlib.compress(array.getvalue())).decode()
    change = {
        "bounds": lambda spec: spec["action_space"]["space"].update(low=encoded),
        "model": lambda spec: spec["config"]["model"].update(custom_model="mine.Model"),
        "class": lambda spec: spec.update(policy_class=Marks()),
        "framework": lambda spec: spec["config"].update(framework="tf2"),
    }[place]
    source = edited(old_filtered[0], tmp_path, "policies/*/*.pkl", lambda x: change(x["policy_spec"]))
    with pytest.raises(InputError, match=message):
        policyport.export(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()
