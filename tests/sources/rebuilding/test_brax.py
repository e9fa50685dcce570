"""Our reading of Brax's checkpoints, and its inference functions, against Brax itself."""

import functools
import random

import numpy as np
import pytest

import policyport
from tests.sources.rebuilding.checks import (
    DRAWS,
    assert_draws_alike,
    assert_exports,
    assert_read_alike,
    observations,
    play,
    seeds,
    some_of,
)
from tests.support import names_of, open_facts

ONE, BY_KEY = {"obs": (7,)}, {"proprio": (7,), "state": (9,)}
NORMAL = {"distribution_type": "normal"}
# The algorithm, the observation, the options of its networks, and the settings that a pickle needs.
CASES = {
    "ppo": ("ppo", ONE, {}, {}),
    "ppo by key": (
        "ppo",
        BY_KEY,
        {"policy_obs_key": "proprio", "activation": "gelu"},
        {"policy_obs_key": "proprio", "activation": "gelu"},
    ),
    "ppo normal": (
        "ppo",
        ONE,
        NORMAL | {"noise_std_type": "log", "mean_clip_scale": 2.0},
        {"mean_clip_scale": 2},
    ),
    "ppo std by state": (
        "ppo",
        ONE,
        NORMAL | {"state_dependent_std": True, "noise_std_type": "log", "activation": "elu"},
        {"activation": "elu", "noise_std_type": "log"},
    ),
    "sac": ("sac", ONE, {}, {"algorithm": "sac", "activation": "relu"}),
    "sac layer norm": (
        "sac",
        ONE,
        {"policy_network_layer_norm": True, "activation": "leaky_relu"},
        {"activation": "leaky_relu"},
    ),
    "sac normal": (
        "sac",
        ONE,
        NORMAL | {"policy_network_layer_norm": True},
        {"algorithm": "sac", "activation": "relu"},
    ),
    "deep and not normalised": (
        "ppo",
        ONE,
        {"policy_hidden_layer_sizes": (8,) * 11},
        {"normalize_observations": False},
    ),
}


class Trained:
    """Random parameters and fitted statistics, saved by the agent's own calls."""

    def __init__(self, name, folder):
        import jax
        from brax.io import model
        from brax.training.acme import running_statistics
        from brax.training.agents.ppo import checkpoint as ppo_checkpoint
        from brax.training.agents.ppo import networks as ppo
        from brax.training.agents.sac import checkpoint as sac_checkpoint
        from brax.training.agents.sac import networks as sac
        from flax import linen

        algorithm, self.shapes, options, self.settings = CASES[name]
        agent, checkpoint = (ppo, ppo_checkpoint) if algorithm == "ppo" else (sac, sac_checkpoint)
        sizes = (
            {"policy_hidden_layer_sizes": (12, 9), "value_hidden_layer_sizes": (6,)}
            if agent is ppo
            else {"hidden_layer_sizes": (12, 9)}
        )
        options = sizes | {key: getattr(linen, x) if key == "activation" else x for key, x in options.items()}
        factory = functools.partial(getattr(agent, f"make_{algorithm}_networks"), **options)
        size, normalizes = self.shapes if len(self.shapes) > 1 else 7, "not normalised" not in name
        self.networks = factory(
            size, 3, **({"preprocess_observations_fn": running_statistics.normalize} if normalizes else {})
        )
        rng, self.key = np.random.default_rng(0), jax.random.PRNGKey(0)
        seen = self.pack({key: rng.normal(1, 3, (64, *x)).astype("f4") for key, x in self.shapes.items()})
        statistics = running_statistics.update(
            running_statistics.init_state(jax.tree.map(lambda x: x[0], seen)), seen
        )
        parts = (self.networks.policy_network, *([self.networks.value_network] if agent is ppo else []))
        weights = jax.tree.map(
            lambda x: x + rng.normal(0, 0.2, x.shape).astype("f4"), [x.init(self.key) for x in parts]
        )
        self.params, self.folder, self.pickle = (statistics, *weights), folder / "run", folder / "params"
        for step in (100, 20):
            params = self.params if step == 100 else jax.tree.map(lambda x: x * 0, self.params)
            checkpoint.save(
                self.folder / "checkpoints",
                step,
                params,
                checkpoint.network_config(size, 3, normalizes, factory),
            )
        model.save_params(str(self.pickle), self.params)
        self.policy = functools.partial(agent.make_inference_fn(self.networks), self.params)

    def pack(self, row):
        return row if len(row) > 1 else row["obs"]


@pytest.mark.parametrize("name", CASES)
def test_folders_pickles_and_functions_act_as_the_framework_does(name, tmp_path):
    trained = Trained(name, tmp_path)
    rows, infer = observations(trained.shapes), trained.policy(deterministic=True)
    answers = play(rows, lambda row: infer(trained.pack(row), trained.key)[0])
    report = assert_exports(trained.folder, tmp_path / "folder", rows, answers)
    assert not report.warnings
    assert names_of(tmp_path / "folder", "inputs") == ["obs_proprio" if "key" in name else "obs"]
    settings = open_facts(trained.pickle, tmp_path / "pickle") | trained.settings
    assert_exports(trained.pickle, tmp_path / "pickle", rows, answers, settings=settings)
    report = assert_exports(infer, tmp_path / "live", rows, answers, example=trained.pack(rows[1]))
    assert report.witness == ["the framework's own way of acting"]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("name", ["ppo", "ppo normal", "ppo std by state"])
def test_draws(name, live, tmp_path):
    import jax

    trained, row = Trained(name, tmp_path), {"obs": observations(ONE)[1]["obs"] / 4}
    infer = jax.jit(trained.policy())
    draws = infer(row["obs"][None].repeat(3000, 0), trained.key)[0]
    assert_draws_alike(infer if live else trained.folder, tmp_path / "out", row, draws, obs_shape=(7,))


def test_a_drawing_function_exports_its_deterministic_action(tmp_path):
    trained, rows = Trained("sac", tmp_path), observations(ONE)
    answers = play(rows, lambda row: trained.policy(deterministic=True)(row["obs"], trained.key)[0])
    assert "--sample" in str(
        assert_exports(trained.policy(), tmp_path / "out", rows, answers, obs_shape=7).notes
    )


@pytest.mark.parametrize("name", ["ppo", "ppo normal"])
def test_value_and_log_probability(name, tmp_path):
    trained, rows = Trained(name, tmp_path), observations(ONE)
    (statistics, policy, value), networks = trained.params, trained.networks

    def act(row):
        given, head = (
            networks.policy_network.apply(statistics, policy, row["obs"]),
            networks.parametric_action_distribution,
        )
        log_prob = head.log_prob(given, head.create_dist(given).mode())
        return {
            "action": head.mode(given),
            "log_prob": log_prob,
            "value": networks.value_network.apply(statistics, value, row["obs"]),
        }

    assert_exports(trained.folder, tmp_path / "out", rows, play(rows, act))


@pytest.mark.parametrize(("name", "usual"), [("ppo", "swish"), ("sac", None)])
def test_what_a_pickle_does_not_say_is_asked_for(name, usual, tmp_path):
    asked = open_facts(Trained(name, tmp_path).pickle, tmp_path / "out")
    assert asked == {"normalize_observations": "true", "activation": usual}


@pytest.mark.parametrize("damage", ["truncated", "missing", "pointer"])
def test_a_damaged_folder(damage, tmp_path):
    folder = Trained("ppo", tmp_path).folder / "checkpoints/000000000100"
    file = max(folder.glob("d/*"), key=lambda path: path.stat().st_size)
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(
            file.read_bytes()[:50] if damage == "truncated" else b"version https://git-lfs.github.com"
        )
    with pytest.raises(policyport.InputError, match="Git LFS" if damage == "pointer" else "damaged"):
        policyport.export(folder, tmp_path / "out")


@pytest.mark.parametrize("seed", seeds(2))
def test_random_configurations_are_read_as_the_framework_acts(seed, tmp_path, monkeypatch):
    rng, switch = random.Random(seed), [True, False]
    names = ["celu", "elu", "gelu", "hard_sigmoid", "hard_swish", "hard_tanh", "leaky_relu", "log_sigmoid"]
    names += ["relu", "relu6", "selu", "sigmoid", "silu", "soft_sign", "softmax", "softplus", "tanh"]
    options = some_of(
        rng,
        activation=names,
        distribution_type=["normal", "normal", "tanh_normal"],
        noise_std_type=["scalar", "log"],
        init_noise_std=[0.5, 2.0],
        state_dependent_std=switch,
    )
    if (algorithm := rng.choice(["ppo", "sac"])) == "ppo":
        shapes = rng.choice([ONE, BY_KEY])
        options |= some_of(rng, mean_clip_scale=[0.5, 3.0], use_distributional_critic=switch)
        options |= some_of(rng, policy_obs_key=list(BY_KEY))
    else:
        shapes = ONE
        options |= some_of(rng, policy_network_layer_norm=switch, q_network_layer_norm=switch)
    monkeypatch.setitem(CASES, "random", (algorithm, shapes, options, {}))
    trained = Trained("random", tmp_path)
    rows = [{key: x / 4 for key, x in row.items()} for row in observations(shapes)]
    every = {key: np.stack([row[key] for row in rows]) for key in shapes}
    actions = np.asarray(trained.policy(deterministic=True)(trained.pack(every), trained.key)[0])
    repeated = {key: x[np.newaxis].repeat(DRAWS, 0) for key, x in rows[1].items()}
    draws = trained.policy()(trained.pack(repeated), trained.key)[0]
    assert_read_alike(trained.folder, rows, [{"action": x} for x in actions], draws)


def test_options_that_are_not_read_are_named(tmp_path):
    folder = Trained("ppo", tmp_path).folder
    file = folder / "checkpoints/000000000100/ppo_network_config.json"
    text = file.read_text()
    file.write_text(text.replace('"init_noise_std"', '"min_std"'))
    assert open_facts(folder, tmp_path / "out") == {"unused_options": None}
    file.write_text(text.replace('"init_noise_std"', '"cnn_stride"'))
    with pytest.raises(policyport.InputError, match=r"cnn_stride .* is not read.*live object"):
        policyport.export(folder, tmp_path / "out")
