"""d3rlpy's algorithms and files. Every expected action comes from d3rlpy itself."""

import dataclasses
import importlib
import json
import pickle
import sys

import gymnasium
import numpy as np
import pytest
import torch

import policyport
from policyport import InputError
from tests.support import (
    AVAILABLE,
    CHOSEN,
    assert_same_action,
    manifest_of,
    names_of,
    open_facts,
    replay_in_onnxruntime,
)

TARGETS = [target for target in CHOSEN if target in AVAILABLE]
MEAN, STD = np.array([0.0, 100.0, -2.0]), np.array([1.0, 20.0, 0.05])
LOW, HIGH = np.array([-3.0, 0.0]), np.array([1.0, 10.0])
IMAGE, PAIR = (1, 8, 8), ((3,), (1, 4, 4))


@pytest.fixture(scope="module")
def d3(with_d3rlpy):
    with with_d3rlpy():
        yield importlib.import_module("d3rlpy")


def build(d3, name, shape=(3,), actions=None, encoder=None, **params):
    """A small algorithm in training mode, whose weights and batch statistics are far from new ones."""
    torch.manual_seed(0)
    kind = getattr(d3.algos, f"{name}Config")
    encoders = [field.name for field in dataclasses.fields(kind) if field.name.endswith("encoder_factory")]
    if encoder is not False:
        params = dict.fromkeys(encoders, encoder or d3.models.VectorEncoderFactory([16, 8])) | params
    if "Transformer" in name or name == "TACR":
        params = {"context_size": 3, "max_timestep": 6, "num_heads": 2, "num_layers": 1} | params
    algo = kind(**params).create()
    algo.create_impl(shape, actions or (4 if is_discrete(algo) else 2))
    for network in algo.impl.modules.get_torch_modules().values():
        for key, x in network.state_dict().items():
            if x.is_floating_point() and not key.endswith("_mask"):
                spread = 1.5 * x[0].numel() ** -0.5 if x.ndim > 1 else 0.1
                x.add_(spread * (torch.rand_like(x) if "running_var" in key else torch.randn_like(x)))
            if key.endswith("_fc.weight"):  # or else one action would win on every observation
                x.sub_(x.mean(1, keepdim=True))
    return algo


def is_discrete(algo):
    return algo.get_action_type().name == "DISCRETE"


def scalers(d3, continuous=True):
    found = {"observation_scaler": d3.preprocessing.StandardObservationScaler(MEAN, STD)}
    return found | ({"action_scaler": d3.preprocessing.MinMaxActionScaler(LOW, HIGH)} if continuous else {})


def observations(algo, rows=40):
    rng = np.random.default_rng(1)

    def part(shape):
        if len(shape) == 3:
            return rng.integers(256, size=(rows, *shape), dtype=np.uint8)
        x = rng.normal(size=(rows, *shape))
        return (x * STD + MEAN if algo.observation_scaler else x).astype("f4")

    shape = algo.observation_shape
    return tuple(map(part, shape)) if shape == PAIR else part(shape)


def saved(algo, folder, how="save"):
    getattr(algo, how)(str(folder / "model.d3"))
    return folder / "model.d3"


def config_text(d3, algo):
    return d3.base.LearnableConfigWithShape(algo.observation_shape, algo.action_size, algo.config).serialize()


def assert_predicts(algo, source, folder, **options):
    policyport.export(source, folder / "out", to=TARGETS, **options)
    obs = observations(algo)
    expected = algo.predict(obs)
    assert len(np.unique(expected)) > 1
    for target in TARGETS:
        assert_same_action(policyport.load(folder / "out", target).predict(obs)[0], expected)


def outputs_of(folder, **inputs):
    starts = np.ones(len(inputs["obs"]), bool)
    return replay_in_onnxruntime(folder / "out/policy.onnx", {**inputs, "episode_start": starts})


def notes_of(folder):
    return " ".join(manifest_of(folder / "out")["notes"])


def pair_encoder(d3):
    """d3rlpy has no encoder for tuples, so its users write one."""

    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3 + 16, 8)

        def forward(self, x):
            return self.layer(torch.cat([x[0], x[1].flatten(1) - 0.5], dim=1)).tanh()

    @dataclasses.dataclass
    class Factory(d3.models.EncoderFactory):
        def create(self, observation_shape):
            return Pair()

        @staticmethod
        def get_type():
            return "pair"

    parts = [scalers(d3)["observation_scaler"], d3.preprocessing.PixelObservationScaler()]
    return {
        "shape": PAIR,
        "encoder": Factory(),
        "observation_scaler": d3.preprocessing.TupleObservationScaler(parts),
    }


CONTINUOUS = "AWAC BC CalQL DDPG IQL PLAS PLASWithPerturbation PRDC ReBRAC SAC TD3 TD3PlusBC"
DISCRETE = "DQN DoubleDQN NFQ DiscreteCQL DiscreteBC DiscreteSAC DiscreteBCQ"


@pytest.mark.parametrize("name", f"CQL {CONTINUOUS} {DISCRETE}".split())
def test_a_saved_algorithm_acts_like_predict(d3, tmp_path, name):
    algo = build(d3, name, **scalers(d3, continuous=name not in DISCRETE.split()))
    assert_predicts(algo, saved(algo, tmp_path), tmp_path)


VARIANTS = {
    "quantiles": lambda d3: build(
        d3, "DQN", q_func_factory=d3.models.QRQFunctionFactory(n_quantiles=5), n_critics=2
    ),
    "implicit quantiles": lambda d3: build(
        d3, "DQN", q_func_factory=d3.models.IQNQFunctionFactory(embed_size=4)
    ),
    "norms and dropout": lambda d3: build(
        d3,
        "TD3",
        encoder=d3.models.VectorEncoderFactory(
            [8, 8], "swish", use_batch_norm=True, use_layer_norm=True, dropout_rate=0.3
        ),
        observation_scaler=d3.preprocessing.MinMaxObservationScaler(MEAN - STD, MEAN + STD),
    ),
    "simba": lambda d3: build(d3, "SAC", encoder=d3.models.encoders.SimBaEncoderFactory(8, 16)),
    "pixels": lambda d3: build(
        d3,
        "BC",
        IMAGE,
        encoder=d3.models.PixelEncoderFactory([[4, 3, 2]], 8, use_batch_norm=True),
        observation_scaler=d3.preprocessing.PixelObservationScaler(),
    ),
    "tuple": lambda d3: build(d3, "DQN", **pair_encoder(d3)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_live_algorithm_acts_like_predict_and_is_left_alone(d3, tmp_path, variant):
    algo = VARIANTS[variant](d3)
    algo.impl.modules.set_train()
    before = dict(vars(algo.impl))
    policyport.export(algo, tmp_path / "out", to=TARGETS)
    assert all(network.training for network in algo.impl.modules.get_torch_modules().values())
    assert vars(algo.impl) == before
    obs = observations(algo)
    for target in TARGETS:
        assert_same_action(policyport.load(tmp_path / "out", target).predict(obs)[0], algo.predict(obs))


def test_discrete_bcq_takes_only_actions_that_its_imitator_allows(d3, tmp_path):
    algo = build(d3, "DiscreteBCQ", action_flexibility=0.7)
    assert_predicts(algo, algo, tmp_path, outputs=["q_values"])
    obs = observations(algo)
    values = np.stack([algo.predict_value(obs, np.full(len(obs), action)) for action in range(4)], axis=1)
    assert (values.argmax(1) != algo.predict(obs)).any()
    assert_same_action(outputs_of(tmp_path, obs=obs)["q_values"], values)


@pytest.mark.parametrize("name", ["SAC", "IQL", "BCQ", "BEAR"])
def test_the_same_noise_gives_the_same_draw(d3, tmp_path, name):
    is_picked = name in ("BCQ", "BEAR")
    algo = build(d3, name, **scalers(d3), **({"n_action_samples": 5} if is_picked else {}))
    if name == "BEAR":  # saturated draws tie in value, and each target's rounding then picks its own
        for weight in algo.impl.policy.parameters():
            weight.data.mul_(0.3)
    policyport.export(
        algo, tmp_path / "out", to=TARGETS, sample=True, outputs=[] if is_picked else ["log_prob"]
    )
    obs, shape = observations(algo), {"BCQ": (5, 4), "BEAR": (5, 2)}.get(name, (2,))
    torch.manual_seed(2)
    expected = algo.predict(obs) if is_picked else algo.sample_action(obs)
    torch.manual_seed(2)
    noise = torch.randn(len(obs), *shape).numpy()
    assert_same_action(outputs_of(tmp_path, obs=obs, noise_action=noise)["action"], expected)


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("CRR", []),
        ("DiscreteSAC", ["q_values", "logits", "log_prob"]),
        ("DiscreteDecisionTransformer", ["logits"]),
    ],
)
def test_draws_follow_the_distribution(d3, tmp_path, name, outputs):
    report = policyport.export(build(d3, name), tmp_path / "out", to=TARGETS, sample=True, outputs=outputs)
    assert report.passed and "distribution" in [check.name for check in report.checks]
    assert set(outputs) < set(names_of(tmp_path / "out", "outputs"))


@pytest.mark.parametrize(("name", "objective"), [("DiscreteCQL", "dqn"), ("TD3PlusBC", "imitation")])
def test_it_can_go_on_learning(d3, tmp_path, name, objective):
    algo = build(d3, name, **scalers(d3, continuous=objective != "dqn"))
    assert policyport.export(algo, tmp_path / "out", to=TARGETS, train=objective).passed


def assert_steps_like_the_wrapper(d3, algo, source, folder, **options):
    """Two episodes, each longer than the context and than max_timestep."""
    policyport.export(source, folder / "out", to=TARGETS, **options)
    obs, rewards = observations(algo, 12), np.random.default_rng(2).normal(size=12).astype("f4")
    sampler = d3.algos.GreedyTransformerActionSampler() if is_discrete(algo) else None
    for target in TARGETS:
        policy, taken = policyport.load(folder / "out", target), []
        for target_return in (5.0, -2.0):
            wrapper = algo.as_stateful_wrapper(target_return, sampler)
            policy.reset(target_return=target_return)
            for step, row in enumerate(zip(*obs, strict=True) if isinstance(obs, tuple) else obs):
                taken.append(wrapper.predict(row, float(rewards[step]) if step else 0.0))
                assert_same_action(policy.act(row, reward=rewards[step]), taken[-1])
        assert len(np.unique(taken)) > 1


@pytest.mark.parametrize(
    ("name", "scaler", "arguments"),
    [
        ("DecisionTransformer", "Multiply", (0.2,)),
        ("DecisionTransformer", "Clip", (-1.0, 4.0, 0.5)),
        ("DecisionTransformer", "MinMax", (-1.0, 4.0)),
        ("DiscreteDecisionTransformer", "Standard", (1.0, 3.0)),
        ("DiscreteDecisionTransformer", "ReturnBased", (6.0, 1.0)),
        ("TACR", "ConstantShift", (-1.0,)),
    ],
)
def test_a_transformer_steps_like_its_stateful_wrapper(d3, tmp_path, name, scaler, arguments):
    rewards = getattr(d3.preprocessing, f"{scaler}RewardScaler")(*arguments)
    algo = build(d3, name, reward_scaler=rewards, **scalers(d3, continuous="Discrete" not in name))
    assert_steps_like_the_wrapper(d3, algo, saved(algo, tmp_path), tmp_path)
    assert {"reward", "target_return"} < set(names_of(tmp_path / "out", "inputs"))
    assert "batch" not in notes_of(tmp_path)


def test_a_stateful_wrapper_of_tuples_is_a_source(d3, tmp_path):
    algo = build(d3, "DecisionTransformer", **pair_encoder(d3))
    assert_steps_like_the_wrapper(d3, algo, algo.as_stateful_wrapper(1.0), tmp_path)


BARE = {
    "DiscreteCQL": lambda d3: ({}, {}),
    "DQN": lambda d3: (
        {"q_func_factory": d3.models.QRQFunctionFactory(n_quantiles=8), "n_critics": 2},
        {"quantiles": 8},
    ),
    "DoubleDQN": lambda d3: ({"q_func_factory": d3.models.IQNQFunctionFactory(embed_size=4)}, {}),
    "DiscreteBCQ": lambda d3: (
        {"share_encoder": False, "action_flexibility": 0.7},
        {"action_flexibility": 0.7},
    ),
    "IQL": lambda d3: (
        {
            "encoder": d3.models.VectorEncoderFactory([8, 6], "tanh", use_batch_norm=True, dropout_rate=0.1),
            "action_scaler": scalers(d3)["action_scaler"],
        },
        {"activation": "tanh", "action_bounds": (LOW, HIGH)},
    ),
    "PLAS": lambda d3: ({}, {}),
    "BC": lambda d3: ({"policy_type": "stochastic"}, {}),
}


@pytest.mark.parametrize("name", BARE)
def test_bare_weights_give_their_sizes(d3, tmp_path, name):
    params, settings = BARE[name](d3)
    algo = build(d3, name, **params)
    file = saved(algo, tmp_path, "save_model")
    usual = open_facts(file, tmp_path / "out", **as_(name))
    assert usual.keys() >= {"activation", "normalizer", *settings}
    assert_predicts(algo, file, tmp_path, **as_(name, **usual | settings))


@pytest.mark.parametrize("more", [{}, {"dropout_rate": 0.1}, {"use_layer_norm": True}])
def test_bare_weights_show_that_the_last_layer_has_no_activation(d3, tmp_path, more):
    encoder = d3.models.VectorEncoderFactory([8, 8], "relu", exclude_last_activation=True, **more)
    algo = build(d3, "TD3", encoder=encoder)
    file = saved(algo, tmp_path, "save_model")
    usual = open_facts(file, tmp_path / "out")
    assert usual.keys() == {"algorithm", "activation", "normalizer", "action_bounds"}
    assert_predicts(algo, file, tmp_path, settings=usual | {"algorithm": "TD3"})


def test_bare_weights_of_images_need_their_size_and_scaler(d3, tmp_path):
    algo = build(
        d3, "BC", (1, 36, 36), encoder=False, observation_scaler=d3.preprocessing.PixelObservationScaler()
    )
    file, settings = (
        saved(algo, tmp_path, "save_model"),
        {"algorithm": "bc", "activation": "relu", "action_bounds": "-1,1"},
    )
    with pytest.raises(InputError, match="observation_scaler=pixel"):
        policyport.export(file, tmp_path / "out", settings=settings, obs_shape=(1, 36, 36))
    assert_predicts(
        algo, file, tmp_path, settings=settings | {"observation_scaler": "pixel"}, obs_shape=(1, 36, 36)
    )


def test_an_environment_tells_quantiles_from_actions(d3, tmp_path):
    encoder = d3.models.VectorEncoderFactory([8], "tanh")
    algo = build(d3, "DQN", (4,), 2, encoder, q_func_factory=d3.models.QRQFunctionFactory())
    file, settings = (
        saved(algo, tmp_path, "save_model"),
        {"algorithm": "DQN", "activation": "tanh", "normalizer": False},
    )
    with pytest.raises(InputError, match="64 outputs may be actions, or quantiles"):
        policyport.export(file, tmp_path / "out", settings=settings)
    assert_predicts(algo, file, tmp_path, settings=settings, env="CartPole-v1", episodes=1)


@pytest.mark.parametrize("way", ["beside", "config", "live"])
def test_bare_weights_take_their_config_from_elsewhere(d3, tmp_path, way):
    algo = build(d3, "TD3", **scalers(d3))
    file, config = tmp_path / "model.pt", tmp_path / ("params.json" if way == "beside" else "other.json")
    algo.save_model(str(file))
    config.write_text(config_text(d3, algo))
    if way == "live":
        assert_predicts(algo, d3.algos.TD3.from_json(str(config)), tmp_path, weights=file)
    else:
        assert_predicts(algo, file, tmp_path, config=config if way == "config" else None, **as_("td3"))


def test_a_run_folder_gives_its_latest_file(d3, tmp_path):
    flat = d3.preprocessing.MinMaxActionScaler([-1.9], [1.8])
    algo = build(d3, "BC", actions=1, action_scaler=flat)
    build(d3, "DQN").save(str(tmp_path / "model_9.d3"))
    algo.save(str(tmp_path / "model_10.d3"))
    assert_predicts(algo, tmp_path, tmp_path, env=gymnasium.make("Pendulum-v1"), episodes=1)
    assert "model_10.d3" in notes_of(tmp_path) and "your job" not in notes_of(tmp_path)


def rewritten(file, change):
    content = pickle.loads(file.read_bytes())
    config = json.loads(content["config"])
    change(config["config"]["params"], content)
    file.write_bytes(pickle.dumps(content | {"config": json.dumps(config)}))
    return file


def test_another_release_and_an_unknown_optimiser_do_not_matter(d3, tmp_path):
    def change(params, content):
        params["optim_factory"]["type"], content["version"] = "lion", "2.3.0"
        del params["compile_graph"]

    algo = build(d3, "DQN")
    assert_predicts(algo, rewritten(saved(algo, tmp_path), change), tmp_path)
    assert "Saved by d3rlpy 2.3.0" in notes_of(tmp_path)


def truncated(file):
    file.write_bytes(file.read_bytes()[:2000])
    return file


def written(folder, content):
    (folder / "model.d3").write_bytes(content)
    return folder / "model.d3"


def diverged(algo):
    next(algo.impl.q_function.parameters()).data.fill_(torch.nan)
    return algo


def bare(d3, folder, name, **params):
    return saved(build(d3, name, **params), folder, "save_model")


def as_(algorithm, **settings):
    return {"settings": {"algorithm": algorithm, **settings}}


REFUSED = {
    "truncated or damaged": lambda d3, at: (truncated(saved(build(d3, "DQN"), at)), {}),
    "not a file from `save`": lambda d3, at: (written(at, b"some text"), {}),
    "one of: AWAC": lambda d3, at: (bare(d3, at, "DQN"), {}),
    "no algorithm PPO": lambda d3, at: (bare(d3, at, "DQN"), as_("PPO")),
    r"imitator\S+ is left over": lambda d3, at: (bare(d3, at, "DiscreteBCQ"), as_("DQN")),
    "Check --set algorithm": lambda d3, at: (bare(d3, at, "DQN"), as_("SAC")),
    "transformer's heads": lambda d3, at: (bare(d3, at, "DecisionTransformer"), as_("DecisionTransformer")),
    "does not apply to discrete": lambda d3, at: (bare(d3, at, "DQN"), as_("DQN", action_bounds="-1,1")),
    "holds its config": lambda d3, at: (saved(build(d3, "DQN"), at), as_("DQN", activation="tanh")),
    "the config says DQN": lambda d3, at: (saved(build(d3, "DQN"), at), as_("SAC")),
    "'pair'.*register that": lambda d3, at: (saved(build(d3, "DQN", **pair_encoder(d3)), at), {}),
    "differs from the layer that shares it": lambda d3, at: (
        rewritten(
            saved(build(d3, "DiscreteBCQ", share_encoder=False), at),
            lambda x, _: x.update(share_encoder=True),
        ),
        {},
    ),
    "is not of the shape": lambda d3, at: (build(d3, "DQN", (5,)), {"weights": bare(d3, at, "DQN")}),
    "a whole algorithm": lambda d3, at: (build(d3, "DQN"), {"weights": saved(build(d3, "DQN"), at)}),
    "has no networks": lambda d3, at: (d3.algos.SACConfig().create(), {}),
    "FQE only estimates": lambda d3, at: (d3.ope.FQE(build(d3, "SAC"), d3.ope.FQEConfig()), {}),
    "has no statistics": lambda d3, at: (
        build(d3, "DQN", observation_scaler=d3.preprocessing.StandardObservationScaler()),
        {},
    ),
    "always built in": lambda d3, at: (build(d3, "SAC", **scalers(d3)), {"normalizer": False}),
    "NaN or infinity": lambda d3, at: (diverged(build(d3, "DQN")), {}),
    "no deterministic action.*--sample": lambda d3, at: (build(d3, "BCQ"), {}),
    "cannot be built in": lambda d3, at: (
        build(d3, "DecisionTransformer").as_stateful_wrapper(1.0, np.tanh),
        {},
    ),
    "is deterministic": lambda d3, at: (build(d3, "TD3"), {"sample": True}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(d3, tmp_path, message):
    source, options = REFUSED[message](d3, tmp_path)
    with pytest.raises(InputError, match=message):
        policyport.export(source, tmp_path / "out", **options)


def test_code_in_a_file_does_not_run(d3, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"q_funcs": {"0._encoder.weight": Touch()}, "optim": {}}, tmp_path / "inner.pt")
    weights = (tmp_path / "inner.pt").read_bytes()
    file = rewritten(saved(build(d3, "DQN"), tmp_path), lambda _, x: x.update(torch=weights, more=Touch()))
    for source in (file, tmp_path / "inner.pt"):
        with pytest.raises(InputError, match="--trust"):
            policyport.export(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_without_d3rlpy_a_file_is_described_and_the_advice_keeps_gymnasium(d3, tmp_path, monkeypatch):
    file = saved(build(d3, "CQL", **scalers(d3)), tmp_path).rename(tmp_path / "model.bin")
    weights = bare(d3, tmp_path, "DQN")
    monkeypatch.setitem(sys.modules, "d3rlpy", None)
    facts = policyport.inspect(file)
    assert (facts["algorithm"], facts["observation_scaler"], facts["version"]) == (
        "cql",
        "standard",
        d3.__version__,
    )
    assert policyport.inspect(weights)["networks"] == "q_funcs, targ_q_funcs"
    with pytest.raises(InputError, match=r'"\.\[d3rlpy\]" && pip install --no-deps'):
        policyport.export(file, tmp_path / "out")
