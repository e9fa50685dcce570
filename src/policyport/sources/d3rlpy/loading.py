"""A private d3rlpy algorithm on the CPU, from a live one or from files."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import d3rlpy
import torch

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding, note
from policyport.environments.classes import kinds
from policyport.files.reading import check_file, read_json
from policyport.frontends.pytorch.copies import check_finite, private_copy
from policyport.sources.base import Options
from policyport.sources.d3rlpy import ALGORITHM, FOR_BARE_WEIGHTS, SCALER, checkpoint, inferring
from policyport.sources.torch_weights import some

_ONLY_TRAINING = ("targ_", "log_")  # target networks, temperatures and multipliers
_EVALUATOR = "FQE only estimates the value of another algorithm's policy. Export that algorithm."


class Agent(torch.nn.Module):
    """An algorithm is no module. This one holds its networks, so that they are copied along with it."""

    def __init__(self, algo: Any) -> None:
        super().__init__()
        # Without optimisers and compiled training steps, which may hold CUDA streams.
        self.algo, impl = copy.copy(algo), copy.copy(algo.impl)
        optimizers = {name: None for name in vars(impl.modules) if name.endswith("optim")}
        for name in vars(impl):
            if name.startswith(("_compute_", "_checkpointer")):
                vars(impl)[name] = None
        impl._modules = dataclasses.replace(impl.modules, **optimizers)
        self.algo._impl, self.algo._device, impl._device = impl, "cpu:0", "cpu:0"
        self.networks = torch.nn.ModuleDict(impl.modules.get_torch_modules())
        self.sampler: Any = None  # of a transformer's stateful wrapper
        self.findings: list[Finding] = []
        self.scaler_unknown = ""  # why its files do not show whether it had an observation scaler


def load_agent(thing: Any, options: Options) -> Agent:
    agent = _from_file(thing, options) if isinstance(thing, Path) else _from_live(thing, options)
    config, named = agent.algo.config, ALGORITHM.read(options.settings)
    if named and not inferring.names_config(named, type(config)):
        raise InputError(
            f"--set algorithm is {named}, but the config says {type(agent.algo).__name__}. Leave it out, "
            f"or move away a {checkpoint.CONFIG_FILE} of another run."
        )
    check_finite(agent)
    scalers = [config.observation_scaler, config.action_scaler, config.reward_scaler]
    for scaler in filter(None, [*scalers, *getattr(config.observation_scaler, "observation_scalers", ())]):
        vars(scaler).update({name: x.cpu() for name, x in vars(scaler).items() if torch.is_tensor(x)})
    used = scalers if "TransformerAlgoBase" in kinds(agent.algo) else scalers[:2]
    if blank := [type(scaler).__name__ for scaler in used if scaler and not scaler.built]:
        raise InputError(
            f"The algorithm's {' and '.join(blank)} has no statistics, and `load_model` restores none. "
            "Build the scaler with those of training, or pass a file from `save`."
        )
    return agent.eval()


def _from_live(thing: Any, options: Options) -> Agent:
    _refuse_settings(options, "a live algorithm")
    algo = thing.algo if "StatefulTransformerWrapper" in kinds(thing) else thing
    if "_FQEBase" in kinds(algo):
        raise InputError(_EVALUATOR)
    if algo.impl is None:
        raise InputError(
            f"This {type(algo).__name__} has no networks. Pass an algorithm that was fitted or loaded, or "
            "call its `build_with_env` and pass --weights."
        )
    agent = private_copy(Agent(algo))
    agent.sampler = getattr(thing, "_action_sampler", None)
    if options.weights:
        check_file(options.weights)
        saved = checkpoint.read(options.weights, options.trust)
        if saved.config:
            raise InputError(
                f"{saved.file} is a whole algorithm, with its own scalers. Pass it as the source, or "
                "have your function return `d3rlpy.load_learnable` of it."
            )
        _fill(agent, saved, "Build the algorithm as it was built for training.")
    return agent


def _from_file(path: Path, options: Options) -> Agent:
    if options.weights:
        raise InputError("--weights goes with a live algorithm, and a file has its own. Leave it out.")
    saved = checkpoint.read(path, options.trust)
    beside, is_set = saved.file.with_name(checkpoint.CONFIG_FILE), _settings_given(options)
    findings, is_inferred = [], False
    if path.is_dir():
        findings.append(note("checkpoint-chosen", f"Took the run's latest file, {saved.file.name}."))
    if saved.config:
        _refuse_settings(options, "a file that holds its config")
        config, fix = saved.config, f"Export it where d3rlpy {saved.version} is installed."
        if saved.version != d3rlpy.__version__:
            text = f"Saved by d3rlpy {saved.version}. The export acts as {d3rlpy.__version__} does."
            findings.append(note("other-release", text))
    elif options.config or (beside.is_file() and not is_set):
        file = options.config or beside
        _refuse_settings(options, f"weights whose config is {file}", takes_config=True)
        config, fix = read_json(file), f"Check that {file} is the config of this run."
        findings.append(note("config-read", f"Took the algorithm and its scalers from {file.name}."))
    else:
        fix = f"Check --set algorithm. {inferring.WITH_CONFIG}"
        problem = f"The tensors in {saved.file} are not those of that algorithm's usual networks"
        with as_input_error(problem, fix):
            config, is_inferred = inferring.infer_config(saved, options), True
        if beside.is_file():
            text = f"Did not use the {beside.name} beside it."
            findings.append(note("config-not-used", text, f"To do so, leave out {', '.join(is_set)}."))
    agent = Agent(_create(config, saved.file))
    agent.findings = findings
    if is_inferred and SCALER.name not in (*options.settings, *options.facts.open):
        agent.scaler_unknown = inferring.SCALER_UNKNOWN
    _fill(agent, saved, fix)
    return agent


def _settings_given(options: Options) -> list[str]:
    """List the given settings that stand in for a config. The algorithm may be named beside one."""
    return [f"--set {x.name}" for x in FOR_BARE_WEIGHTS if x.name in options.settings and x is not ALGORITHM]


def _refuse_settings(options: Options, subject: str, takes_config: bool = False) -> None:
    given = _settings_given(options)
    if options.config and not takes_config:
        given.append("--config")
    if given:
        raise InputError(f"{', '.join(given)} does not apply to {subject}. Leave it out.")


def _create(config: Any, file: Path) -> Any:
    fix = (
        "If it names an encoder, scaler or algorithm of your own, register that in a function that returns "
        "the loaded algorithm, and pass file.py:function."
    )
    with as_input_error(f"d3rlpy {d3rlpy.__version__} cannot build the config of {file}", fix):
        inner = config["config"]
        if inner["type"] == "fqe":
            raise InputError(_EVALUATOR)
        params = inner["params"] | inferring.any_optimizers(inner["params"])
        text = json.dumps(config | {"config": inner | {"params": params}})
        return d3rlpy.base.LearnableConfigWithShape.deserialize(text).create("cpu:0")


def _fill(agent: Agent, saved: checkpoint.Checkpoint, fix: str) -> None:
    """Load every tensor. Unlike `load_model`, this minds networks that are left over, and no optimiser."""
    ours = _acting_tensors({name: network.state_dict() for name, network in agent.networks.items()})
    theirs = _acting_tensors(saved.networks)
    unfit = [f"it lacks {name}" for name in ours if name not in theirs]
    unfit += [f"{name} is left over" for name in theirs if name not in ours]
    unfit = unfit or [
        f"{name} is not of the shape {tuple(x.shape)}"
        for name, x in ours.items()
        if getattr(theirs[name], "shape", None) != x.shape
    ]
    if not unfit:
        agent.networks.load_state_dict(theirs, strict=False)
        unfit = [
            f"{name} differs from the layer that shares it"
            for name, x in ours.items()
            if not torch.allclose(x, theirs[name].to(x.dtype), 0, 0, equal_nan=True)
        ]
    if unfit:
        name = type(agent.algo).__name__
        raise InputError(f"{saved.file} does not fit this {name}: {some(unfit, 3)}. {fix}")


def _acting_tensors(networks: dict[str, Any]) -> dict[str, Any]:
    acting = [name for name in networks if not name.startswith(_ONLY_TRAINING)]
    return {f"{name}.{key}": x for name in acting for key, x in networks[name].items()}
