"""Each option that an installed release has must be classified. The options are taken from its own code."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import yaml

from policyport import InputError
from policyport.sources.brax import keys as brax_keys
from policyport.sources.rebuilding.config import Config
from policyport.sources.rl_games import keys as rl_games_keys
from policyport.sources.rsl_rl import keys as rsl_rl_keys
from policyport.sources.skrl import keys as skrl_keys


def unknown(keys, section):
    return [".".join(entry.path) for kind, entry in keys.unread(Config("", section)) if kind == "unknown"]


def options(*functions, but=""):
    """Make a section that sets each argument of `functions`, but for those that their caller passes."""
    arguments = [x for function in functions for x in inspect.signature(function).parameters.values()]
    named = {x.name for x in arguments if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    assert named
    return dict.fromkeys(named - set(but.split()), 1)


def looked_up(variable, code):
    """Make a section that sets each key which `code` reads from the dict `variable`."""
    found = re.findall(rf"""\b{variable}(?:\[|\.get\(|\.pop\()["'](\w+)["']""", inspect.getsource(code))
    return dict.fromkeys(found, 1)


def members(package):
    """Give what each module of `package` defines, by name."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    modules = [importlib.import_module(module.name) for module in found]
    return {
        name: x
        for module in modules
        for name, x in vars(module).items()
        if getattr(x, "__module__", "") == module.__name__ and not name.startswith("_")
    }


def test_an_unknown_key_is_found_at_any_depth():
    layers = [8, "flatten", {"conv2d": [2, 3]}, {"conv2d": {"stride": 2, "new": 1}}, {"lstm": 8}]
    section = {"network": [{"layers": layers, "skip": [1]}], "unset": None, "off": False}
    expected = ["network.0.layers.3.conv2d.new", "network.0.layers.4.lstm", "network.0.skip", "off"]
    assert unknown(skrl_keys.MODEL, section) == expected
    section = {"cnn_cfg": {"front": {"stride": 1, "new": 1}, "other": [1, 2]}}
    assert unknown(rsl_rl_keys.MODEL, section) == ["cnn_cfg.front.new", "cnn_cfg.other"]


RUNNER = rsl_rl_keys.of_runner("actor", rsl_rl_keys.MODEL)


@pytest.mark.parametrize(
    ("keys", "typed", "expected"),
    [
        (skrl_keys.SCALER, "{clip_threshold:2.5}", ["clip_threshold:2.5"]),
        (skrl_keys.SCALER, "{clip_threshold: 2,5}", ["5"]),
        (skrl_keys.MODEL, "{clip_mean_action: null, of_a_fork: null}", ["clip_mean_action"]),
        (skrl_keys.AGENT, "state_preprocessor_kwargs:\n  clip_threshold:2.5", ["state_preprocessor_kwargs"]),
        (skrl_keys.AGENT, "{state_preprocesor_kwargs: {}, rollouts: 8}", ["state_preprocesor_kwargs"]),
        (RUNNER, "{clip_action: 1, class_name: Runner, seed: 1}", ["clip_action"]),
        (RUNNER, "{clip_action: 1, clip_actions: 1}", []),
        (rl_games_keys.PARAMS, "ev: {clip_observations: 5}", ["ev.clip_observations"]),
        (rl_games_keys.PARAMS, "config: {env: {clip_observations: 5}}", ["config.env.clip_observations"]),
        (rl_games_keys.PARAMS, "{env: {clip_observations: 5}, task: {clip_observations: 9}}", []),
        (RUNNER, "{actor: {activation: elu}, distribution_cfg: {class_name: Beta}}", ["distribution_cfg"]),
        (
            rl_games_keys.PARAMS,
            "{env: {clip_observation: 5}, config: {clip_value: true}}",
            ["env.clip_observation"],
        ),
    ],
)
def test_a_slip_is_unknown_even_among_the_trainings_own_keys(keys, typed, expected, tmp_path):
    (tmp_path / "agent.yaml").write_text(typed)
    assert unknown(keys, Config.read(tmp_path / "agent.yaml").root) == expected


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        (b'{"a": {"activation": "elu",\n"activation": "tanh"}}', "activation stands twice.*line 1 and 2"),
        ('{\n"note": "réglé"}'.encode("latin-1"), "not plain UTF-8 text, in line 2"),
    ],
)
def test_a_slip_in_json_is_named_with_its_line(typed, named, tmp_path):
    (tmp_path / "config.json").write_bytes(typed)
    with pytest.raises(InputError, match=named):
        Config.read(tmp_path / "config.json")


@pytest.mark.parametrize("version", ["2.3.3", "3.3.0", "4.0.1", "6.1.0"])
def test_rsl_rl(version, release):
    release("rsl_rl", f"rsl_rl_lib-{version}")
    is_old = version < "4"
    classes = members("rsl_rl.modules") | members("rsl_rl.networks" if is_old else "rsl_rl.models")

    def arguments(pattern):
        passed = (
            "obs obs_groups obs_set num_actions num_actor_obs num_critic_obs num_student_obs num_teacher_obs "
            "input_dim input_channels output_dim"
        )
        chosen = [x for name, x in classes.items() if re.fullmatch(pattern, name)]
        found = options(*chosen, but=passed) if chosen else {}
        return found | {key: 1 for x in chosen for key in looked_up("kwargs", x)}

    inner = {"cnn_cfg": "CNN", "network_cfg": r"\w*MLP", "distribution_cfg": r"\w+Distribution"}
    section = arguments(r"(ActorCritic|StudentTeacher)\w*" if is_old else r"(?!Q)\w+Model")
    assert "activation" in section
    for key in section:
        if key.endswith("_cfg"):
            section[key] = arguments(inner[key.removeprefix("actor_").removeprefix("critic_")])
            assert section[key]
    assert not unknown(rsl_rl_keys.POLICY if is_old else rsl_rl_keys.MODEL, section)


@pytest.mark.parametrize("version", ["1.4.3", "2.1.1"])
def test_skrl(version, release):
    release("skrl", f"skrl-{version}")
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    found = members("skrl.utils.model_instantiators.torch")
    shared = found.pop("shared_model")
    found.pop("tabular_model", None)  # which no runner builds
    models = [x for name, x in found.items() if name.endswith("_model")]
    section = options(*models, but="observation_space state_space action_space device")
    section |= looked_up("parameter", shared)
    if deprecated := found.get("convert_deprecated_parameters"):
        section |= looked_up("parameters", deprecated)
    kinds = {"linear": torch.nn.Linear, "conv2d": torch.nn.Conv2d, "flatten": torch.nn.Flatten}
    code = inspect.getsource(inspect.getmodule(found["generate_containers"]))
    assert set(re.findall(r'layer_type == "(\w+)"', code)) == kinds.keys()
    layers = [{name: options(kind)} for name, kind in kinds.items()]
    section["network"] = [looked_up("item", found["generate_containers"]) | {"layers": layers}]
    assert "activations" in section["network"][0]
    assert not unknown(skrl_keys.MODEL, section)
    assert not unknown(skrl_keys.SCALER, options(RunningStandardScaler))


def _path_of(node):
    """Give the keys by which an expression of rl_games' builders reaches into its config, if it does."""
    match node:
        case ast.Name(id="params") | ast.Attribute(attr="params"):
            return ()
        case ast.Attribute(attr="space_config"):
            return ("space", "continuous")
        case (
            ast.Subscript(value=whole, slice=ast.Constant(value=key))
            | ast.Call(func=ast.Attribute(value=whole, attr="get"), args=[ast.Constant(value=key), *_])
            | ast.Compare(left=ast.Constant(value=key), ops=[ast.In()], comparators=[whole])
        ) if (start := _path_of(whole)) is not None:
            return (*start, key)
    return None


def test_rl_games(release):
    release("rl_games", "rl_games-1.6.5")
    from rl_games.algos_torch import network_builder

    builders = (network_builder.A2CBuilder, network_builder.SACBuilder)
    nodes = [node for builder in builders for node in ast.walk(ast.parse(inspect.getsource(builder)))]
    paths = set(filter(None, map(_path_of, nodes)))
    assert {("rnn", "concat_output"), ("space", "continuous", "mu_init"), ("cnn",)} < paths
    for path in paths:
        section = 1
        for key in reversed(path):
            section = {key: section}
        assert not unknown(rl_games_keys.NETWORK, section)

    files = (Path(network_builder.__file__).parents[1] / "configs").rglob("*.yaml")
    configs = [yaml.load(file.read_bytes(), yaml.CSafeLoader).get("params") for file in files]
    stock = [x for x in configs if x and x["network"]["name"] in ("actor_critic", "soft_actor_critic")]
    assert len(stock) > 100
    for config in stock:
        assert not unknown(rl_games_keys.PARAMS, config)


def test_brax():
    from brax.training.agents.ppo import checkpoint, networks_vision
    from brax.training.agents.ppo import networks as ppo
    from brax.training.agents.sac import networks as sac

    for factory in (ppo.make_ppo_networks, networks_vision.make_ppo_networks_vision, sac.make_sac_networks):
        config = checkpoint.network_config(7, 3, True, factory).to_dict()
        config["network_factory_kwargs"] = dict.fromkeys(config["network_factory_kwargs"], 1)
        assert "activation" in config["network_factory_kwargs"]
        assert not unknown(brax_keys.CONFIG, config)
