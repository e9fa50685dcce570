"""Our reading of rl_games' checkpoints, and its live players, against rl_games itself."""

import copy
import random
import shutil
import types

import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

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
from tests.sources.rebuilding.toy import BOUNDED, HIGH, LOW, Toy, space_of
from tests.support import codes_of, open_facts

ONE = {"obs": (7,)}
BOUNDS = {"action_bounds": (LOW, HIGH)}
DEFAULT = {"name": "default"}


def rnn(name, **options):
    return {"rnn": {"name": name, "units": 6, "layers": 2, **options}}


def continuous(**options):
    usual = {"mu_activation": "None", "sigma_activation": "None", "mu_init": DEFAULT, "sigma_init": DEFAULT}
    return {"space": {"continuous": {**usual, "fixed_sigma": True, **options}}}


# The action space, the network's options, and those of the run.
CASES = {
    "shared": (BOUNDED, continuous(), {}),
    "separate": (
        BOUNDED,
        continuous(mu_activation="tanh", fixed_sigma=False) | {"separate": True},
        {"normalize_input": False},
    ),
    "no clamp": (BOUNDED, continuous(), {"clip_actions": False}),
    "lstm first": (
        BOUNDED,
        continuous() | rnn("lstm", before_mlp=True, layer_norm=True, concat_output=True),
        {},
    ),
    "lstm last": (
        BOUNDED,
        continuous() | rnn("lstm", concat_input=True, layer_norm=True) | {"separate": True},
        {},
    ),
    "gru first": (
        BOUNDED,
        continuous() | rnn("gru", before_mlp=True, concat_input=True) | {"separate": True},
        {},
    ),
    "gru last": (
        BOUNDED,
        continuous() | rnn("gru", concat_input=True, concat_output=True),
        {"normalize_input": False},
    ),
    "discrete": (Discrete(4), {"space": {"discrete": None}} | rnn("lstm"), {}),
    "multi-discrete": (
        Tuple([Discrete(2), Discrete(3)]),
        {"space": {"multi_discrete": None}, "separate": True},
        {},
    ),
    "sac": (
        BOUNDED,
        continuous() | {"name": "soft_actor_critic", "separate": True, "log_std_bounds": [-4, 1]},
        {},
    ),
}


@pytest.fixture
def train(release, tmp_path):
    """Makes a player whose statistics have moved, and saves its model as the trainer does."""

    def train(name, place=lambda params: {"params": params}, file="params/agent.yaml"):
        release("rl_games", "rl_games-1.6.5")
        from rl_games.algos_torch import torch_ext
        from rl_games.torch_runner import Runner

        action_space, network, options = CASES[name]
        algorithm, kind = {
            "discrete": ("a2c_discrete", "discrete_a2c"),
            "multi-discrete": ("a2c_discrete", "multi_discrete_a2c"),
            "sac": ("sac", "soft_actor_critic"),
        }.get(name, ("a2c_continuous", "continuous_a2c_logstd"))
        mlp = {"units": [12, 9], "activation": "swish", "initializer": DEFAULT}
        config = {
            "name": "toy",
            "env_name": "toy",
            "normalize_input": True,
            "normalize_value": name != "sac",
            "reward_shaper": {},
            "device_name": "cpu",
            **options,
        }
        params = {
            "seed": 1,
            "algo": {"name": algorithm},
            "model": {"name": kind},
            "network": {"name": "actor_critic", "mlp": mlp, **network},
            "config": config,
        }
        folder = tmp_path / "run"
        for made in ((folder / file).parent, folder / "nn"):
            made.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(yaml.dump(place(copy.deepcopy(params))))
        config["env_info"] = {"observation_space": space_of(ONE), "action_space": action_space}
        runner = Runner()
        runner.load({"params": params})
        player = runner.create_player()
        model = player.model.train()
        for statistics, size in (("running_mean_std", 7), ("value_mean_std", 1)):
            if hasattr(model, statistics):
                getattr(model, statistics)(1 + 3 * torch.randn(64, size))
        for parameter in model.eval().parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        saved = {
            "model": {f"_orig_mod.{key}": x for key, x in model.state_dict().items()},
            "last_mean_rewards": np.float32(3),
        }
        if name == "sac":
            saved = {
                x: getattr(model.sac_network, x).state_dict() for x in ("actor", "critic", "critic_target")
            }
            saved["running_mean_std"] = model.running_mean_std.state_dict()
        torch_ext.save_checkpoint(str(folder / "nn/toy"), saved)
        player.restore(str(folder / "nn/toy.pth"))
        player.has_batch_dimension = True
        return player, folder, BOUNDS if action_space is BOUNDED else {}

    return train


@torch.no_grad()
def answers_of(player, rows, limit=np.inf):
    return play(
        rows,
        lambda row: player.get_action(torch.tensor(row["obs"].clip(-limit, limit))[None], True),
        player.reset,
    )


@pytest.mark.parametrize("name", CASES)
def test_files_and_live_players_act_as_the_framework_does(name, train, tmp_path):
    player, folder, settings = train(name)
    rows = observations(ONE)
    answers = answers_of(player, rows)
    report = assert_exports(folder, tmp_path / "files", rows, answers, settings=settings)
    assert ("setting-not-used" in codes_of(report)) == (name == "no clamp")
    assert_exports(player, tmp_path / "live", rows, answers)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("name", ["separate", "multi-discrete", "sac"])
def test_draws(name, live, train, tmp_path):
    player, folder, settings = train(name)
    row = {"obs": observations(ONE)[1]["obs"] / 4}
    draws = player.get_action(torch.tensor(row["obs"]).expand(3000, -1), False).detach()
    if name == "sac":
        assert open_facts(folder, tmp_path / "out", sample=True, settings=settings) == {"release": "1.6.5"}
        settings = settings | {"release": "1.6.5"}
    assert_draws_alike(
        player if live else folder, tmp_path / "out", row, draws, settings={} if live else settings
    )


@pytest.mark.parametrize("name", ["shared", "lstm last"])
def test_value(name, train, tmp_path):
    player, folder, settings = train(name)
    rows = observations(ONE)

    @torch.no_grad()
    def act(row):
        seen = torch.tensor(row["obs"])[None]
        value = player.model({"is_train": False, "obs": seen, "rnn_states": player.states})["values"]
        return {"action": player.get_action(seen, True), "value": value}

    answers = play(rows, act, player.reset)
    assert_exports(folder, tmp_path / "files", rows, answers, settings=settings)
    assert_exports(player, tmp_path / "live", rows, answers)


def test_the_clips_of_a_hydra_config(train, tmp_path):
    def hydra(params):
        params["network"]["mlp"]["activation"] = "${....usual}"
        params["config"]["num_actors"] = "${resolve_default:4096,${...num_envs}}"
        task = {"env": {"clipObservations": "${limit}", "clipActions": 0.25}}
        return {"task": task, "train": {"params": params, "usual": "swish"}, "limit": 2.5}

    player, folder, settings = train("shared", hydra, "config.yaml")
    rows = observations(ONE)
    answers = [{"action": x["action"].clip(-0.25, 0.25)} for x in answers_of(player, rows, 2.5)]
    assert_exports(folder, tmp_path / "out", rows, answers, settings=settings)


def test_isaac_labs_clip_is_the_bounds(train, tmp_path):
    player, folder, _ = train(
        "shared", lambda x: {"params": x | {"env": {"clip_observations": 2.0, "clip_actions": 3.0}}}
    )
    player.actions_low, player.actions_high, rows = -torch.tensor(3.0), torch.tensor(3.0), observations(ONE)
    assert not assert_exports(folder, tmp_path / "out", rows, answers_of(player, rows, 2)).warnings


def test_the_best_checkpoint_and_else_the_latest(train, tmp_path):
    _, folder, _ = train("shared")
    for name in ("last_toy_ep_9_rew_900.5.pth", "last_toyep100rew[-2.1].pth"):
        (folder / "nn" / name).write_bytes((folder / "nn/toy.pth").read_bytes())
    assert policyport.inspect(folder)["checkpoint"].endswith("toy.pth")
    (folder / "nn/toy.pth").unlink()
    assert "ep100" in str(
        policyport.export(folder, tmp_path / "out", settings={"action_bounds": "-1,1"}).notes
    )


def test_what_the_files_do_not_say_is_asked_for_at_once(train, tmp_path):
    player, folder, settings = train("shared")
    assert open_facts(folder, tmp_path / "out") == {"action_bounds": "-1,1"}
    next(folder.rglob("*.yaml")).unlink()
    usual = {
        "activation": "elu",
        "mu_activation": "none",
        "action_bounds": "-1,1",
        "clip_observations": "inf",
    }
    assert open_facts(folder, tmp_path / "out") == usual
    rows = observations(ONE)
    assert_exports(
        folder,
        tmp_path / "out",
        rows,
        answers_of(player, rows),
        settings=usual | settings | {"activation": "swish"},
    )


def random_case(rng):
    """Give the name of the case whose algorithm to use, and a random one for its place."""
    names, switch = (
        ["relu", "tanh", "sigmoid", "elu", "selu", "swish", "gelu", "softplus", "None"],
        [True, False],
    )
    name = rng.choice(["shared", "shared", "shared", "discrete", "multi-discrete", "sac"])
    action_space, network, _ = CASES[name]
    mlp = {"units": rng.choice([[8], [12, 9]]), "activation": rng.choice(names), "initializer": DEFAULT}
    network = {key: x for key, x in network.items() if key != "rnn"} | {"mlp": mlp}
    network |= some_of(rng, normalization=["layer_norm", "batch_norm"], value_activation=names)
    if name == "sac":
        return name, (action_space, network | some_of(rng, log_std_bounds=[[-2, 0], [-5, 2]]), {})
    network |= some_of(rng, separate=switch)
    if name == "shared":
        after = ["tanh", "sigmoid", "None"]
        network |= continuous(**some_of(rng, mu_activation=after, sigma_activation=after, fixed_sigma=switch))
    if rng.random() < 0.6:
        wiring = dict.fromkeys(["before_mlp", "layer_norm", "concat_input", "concat_output"], switch)
        network |= rnn(rng.choice(["lstm", "gru"]), **some_of(rng, layers=[1, 3], **wiring))
    return name, (action_space, network, some_of(rng, normalize_input=switch, clip_actions=switch))


def test_random_configurations_are_read_as_the_framework_acts(train, monkeypatch):
    for seed in seeds(8):
        name, case = random_case(random.Random(seed))
        print(seed, name, case)
        with monkeypatch.context() as patch:
            patch.setitem(CASES, name, case)
            player, folder, settings = train(name)
        rows = [{"obs": row["obs"] / 4} for row in observations(ONE)]
        answers = answers_of(player, rows)
        player.batch_size = DRAWS
        player.reset()
        draws = player.get_action(torch.tensor(rows[1]["obs"]).expand(DRAWS, -1), False).detach()
        assert_read_alike(folder, rows, answers, draws, release="1.6.5", **settings)
        shutil.rmtree(folder)


def test_bytes_are_divided_by_255(train, tmp_path):
    class Ram(Toy):
        def observe(self):
            return self.np_random.integers(256, size=7, dtype=np.uint8)

    (player, folder, _), env = train("multi-discrete"), Ram(ONE, MultiDiscrete([2, 3]))
    env.observation_space = Box(0, 255, (7,), np.uint8)
    player.model.running_mean_std.running_mean.fill_(0.5)
    player.model.running_mean_std.running_var.fill_(0.01)
    torch.save({"model": player.model.state_dict()}, folder / "nn/toy.pth")
    rows = [{"obs": env.reset(seed=seed)[0]} for seed in range(24)]
    answers = play(rows, lambda row: player.get_action(torch.tensor(row["obs"])[None], True))
    assert_exports(folder, tmp_path / "out", rows, answers, env=env, episodes=1)


def test_what_differs_between_the_releases_of_sac(train, tmp_path):
    (player, folder, settings), rows = train("sac"), [{"obs": x["obs"] / 4} for x in observations(ONE)]
    from rl_games.algos_torch.sac_agent import SACAgent
    from rl_games.algos_torch.sac_helper import SquashedNormal

    answers = answers_of(player, rows)
    with torch.no_grad():
        seen = player.model.norm_obs(torch.tensor(np.stack([row["obs"] for row in rows])))
        mean, log_std = player.model.sac_network.actor.trunk(seen).chunk(2, -1)
    clamped = SquashedNormal(mean[1], log_std[1].clamp(-4, 1).exp())  # as 1.6.1 has it
    draws = clamped.sample((DRAWS,)).clamp(*player.action_range)
    assert_read_alike(folder, rows, answers, draws, release="1.6.1", **settings)

    saved, low, high = torch.load(folder / "nn/toy.pth"), torch.tensor(LOW), torch.tensor(HIGH)
    torch.save(saved | {"log_alpha": torch.zeros(1)}, folder / "nn/toy.pth")
    assert open_facts(folder, tmp_path / "out", settings=settings) == {"rescale_actions": "true"}
    trainer = types.SimpleNamespace(
        action_scale=(high - low) / 2, action_bias=(high + low) / 2, action_low=low, action_high=high
    )
    trained = [{"action": x.numpy()} for x in SACAgent.rescale_actions(trainer, mean.tanh())]
    assert_read_alike(folder, rows, trained, rescale_actions=True, **settings)

    del saved["running_mean_std"]
    torch.save(saved, folder / "nn/toy.pth")
    assert open_facts(folder, tmp_path / "out", settings=settings) == {"normalizer": None}
