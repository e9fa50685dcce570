"""Where skrl keeps a policy and its preprocessor, and how it builds a model from a config."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from policyport.contract import settings, spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.sources.rebuilding import heads, layers, networks
from policyport.sources.rebuilding.actions import Actions, Bounds
from policyport.sources.rebuilding.actor import Actor, zero_row
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.convolutions import convolution
from policyport.sources.rebuilding.normalizers import read_statistics
from policyport.sources.rebuilding.run import NO_CLIP, Run
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.sources.skrl import CLIP_THRESHOLD, DISTRIBUTION, OUTPUT, RELEASE, ROLES

_TRAINING_ONLY = r"value|critic|target|discriminator|amp_|\w*(optimizer|preprocessor)|policy\.value_"
_ACTIVATIONS = {"elu", "leaky_relu", "relu", "selu", "sigmoid", "softmax", "softplus", "softsign", "tanh"}
_NEW, _OLD = "observation_preprocessor", "state_preprocessor"


def read(run: Run) -> SavedPolicy:
    tensors, agent = _modules(run), run.config["agent"]
    # From 2.0 the state is the critic's, with a preprocessor of its own, unless the policy reads it.
    is_new = tensors[_NEW] or _NEW in agent
    reads_state = "STATES" in str(run.config["models"].first(*ROLES)["network"].value())
    name = _NEW if is_new and not reads_state else _OLD
    stated = name if _NEW in agent or (is_new and reads_state) else _OLD  # 2.x renames a lone older key
    is_wanted = tensors[name] and run.options.normalizer is None
    if is_wanted and not (agent or is_new or run.options.is_normalizer) and _release(run) > 1:
        return SavedPolicy(tensors, tensors.first(*ROLES), tensors[_NEW], None, _TRAINING_ONLY)
    options = agent[f"{stated}_kwargs"]
    clip = run.known(CLIP_THRESHOLD, options["clip_threshold"])
    if is_wanted and not agent:
        where = "It is an argument of RunningStandardScaler, in the agent's config."
        clip = run.fact(CLIP_THRESHOLD, options["clip_threshold"], where, 5, (5, 10, "inf"))
    statistics = read_statistics(tensors[name], options["epsilon"].get(float, None), clip)
    if is_new and reads_state:
        text = "The policy reads STATES, so `obs` is the environment's state in skrl 2."
        run.findings.append(note("observes-state", text))
    elif agent and bool(agent[stated]) != bool(statistics):
        raise run.mismatch(f"only one of the two has a RunningStandardScaler as its {name}")
    rule = _TRAINING_ONLY if statistics else rf"(?!{name})({_TRAINING_ONLY})"
    return SavedPolicy(tensors, tensors.first(*ROLES), tensors[name], statistics, rule)


def _release(run: Run) -> int:
    why = f"The {_OLD} is the policy's in skrl 1, and the critic's in skrl 2."
    return run.fact(RELEASE, run.config["agent"], f"{why} See `pip show skrl` where it trained.", 1, (1, 2))


def _modules(run: Run) -> SavedTensors:
    """Find one agent's modules: in the file, among several agents' there, or stored in files side by side."""
    path, trust = run.checkpoint, run.options.trust
    tensors = SavedTensors.load(path, trust)
    if "log_std_parameter" in tensors or any("_container" in name for name in tensors):
        role = "q_network" if "q_network" in path.name else "policy"
        modules = {role: tensors.by_name}
        for name in (_NEW, _OLD, "value", "value_preprocessor"):
            file = path.with_name(path.name.replace(role, name))
            if file != path and file.exists():
                modules[name] = SavedTensors.load(file, trust).by_name
        return SavedTensors.of(modules, tensors.origin)
    if tensors.first(*ROLES):
        return tensors
    agent = run.facts.choose(settings.AGENT, list(tensors), f"{path.name} holds one policy for each agent.")
    return SavedTensors.of(tensors[agent].state_dict(), tensors.origin)


def rebuild(run: Run, saved: SavedPolicy) -> Actor:
    role, critic, value = saved.policy.name, None, None
    policy = _model(run, saved.policy, role)
    has_own_state = saved.tensors[_NEW] and _OLD in run.config["agent"]
    if len(policy.reads) > 1 and saved.tensors[_NEW]:
        raise InputError("This policy reads both observations and states. An export takes only one of them.")
    space = run.observation(policy.width, saved.statistics)
    with run.checking_sizes(space):
        size = policy(zero_row(space)).shape[-1]
    if run.wants("value"):
        run.need_critic(saved.tensors["value"] and run.config["models.value.network"])
        critic = networks.Trunk(_model(run, saved.tensors["value"], "value"))
        run.need_critic(critic.before.reads == policy.reads or not has_own_state)
        value = layers.Denormalize(read_statistics(saved.tensors["value_preprocessor"]))
    head, actions = _head(run, saved.policy, size)
    whole = networks.ActorCritic(networks.Trunk(policy), head, critic, value)
    return Actor(run.config["agent.class"].get(str, "agent"), whole, space, actions)


def _model(run: Run, tensors: SavedTensors, role: str) -> networks.Containers:
    """Build the model of `role`. A shared one has its first role's containers, and a last layer for each."""
    models, last = run.config["models"], tensors.first(f"{role}_layer", "mean_layer", "mean_net.0")
    config = models[role]
    if models and not config:
        raise run.mismatch(f"it has no model of a {role}")
    built = networks.Containers(run.config.origin or "--set")
    shared = models.first(*(f"{name}.network" for name in (*models.parts(), role))) if last else None
    for container in (shared or config["network"]).parts().values():
        place = tensors[f"{container['name'].value()}_container"]
        stack = _listed_layers(run, place, container["layers"], _activations(run, container["activations"]))
        built.add(container["name"].value(), container["input"].get(OUTPUT.parse, "STATES"), stack)
    if built.inputs:
        output = _output(run, config) if role in ROLES else config["output"].get(OUTPUT.parse, "ONE")
        built.set_output(last or place[len(stack)], output)
        return built
    # One plain stack: as skrl built it up to 1.2, or as most hand-written models are.
    *hidden, last = *layers.numbered(tensors.first("net_container", "net")), *filter(None, [last])
    where = "See the definition of the policy's model."
    names = run.activations(config["hidden_activation"], where, None, bool(hidden))
    built.add("net", "STATES", layers.mlp(hidden, names, activate_last=True))
    run.expect(config["hiddens"], list, layers.widths(built))
    scale, function = config["output_scale"].value(1), config["output_activation"].value() or "identity"
    stated = f"{scale} * {function}(ACTIONS)"
    built.set_output(last, run.known(OUTPUT) or (stated if config["hiddens"] else _output(run, config)))
    return built


def _listed_layers(run: Run, tensors: SavedTensors, config: Config, names: Sequence[str]) -> nn.Sequential:
    """Build layers listed as widths or `{kind: options}`. All but `flatten` get an activation of `names`."""
    stack, stated = nn.Sequential(), list(config.parts().values())
    for layer, after in zip(stated, layers.activations(names, len(stated)), strict=True):
        kind, options = next(iter(layer.parts().items()), (str(layer.value()), layer))
        if (kind := kind.lower()) == "flatten":
            start, end = options.first("start_dim", "0"), options.first("end_dim", "1")
            stack.append(nn.Flatten(start.get(int, 1), end.get(int, -1)))
            continue
        saved = tensors[len(stack)]
        stack.append(_convolution(saved, options) if kind == "conv2d" else _linear(run, saved, options))
        if not isinstance(after, nn.Identity):  # which has no index among skrl's layers
            stack.append(after)
    return stack


def _linear(run: Run, tensors: SavedTensors, options: Config) -> nn.Linear:
    layer = layers.linear(tensors)
    width = options.first("out_features", "features", "0") or options
    if not isinstance(width.value(), str):  # a name, such as ACTIONS
        run.expect(width, int, layer.out_features)
    return layer


def _convolution(tensors: SavedTensors, options: Config) -> nn.Conv2d:
    """Build a Conv2d. As a list, the options are the channels, the kernel, the stride and the padding."""
    stride, padding = options.first("stride", "strides", "2").value(1), options.first("padding", "3").value(0)
    others = {name: options[name].value() for name in ("dilation", "groups", "padding_mode") if options[name]}
    padding = padding.lower() if isinstance(padding, str) else padding
    return convolution(tensors, stride=stride, padding=padding, **others)


def _output(run: Run, config: Config) -> str:
    where = "See what the model's `compute` returns: ACTIONS is that layer, as in 2*tanh(ACTIONS)."
    possible = ("ACTIONS", "tanh(ACTIONS)", "2*tanh(ACTIONS)")
    return run.fact(OUTPUT, config["output"], where, "ACTIONS", possible)


def _activations(run: Run, stated: Config) -> Sequence[str]:
    names = run.known(settings.ACTIVATION, stated) or [""]
    if not run.is_set(settings.ACTIVATION) and (unknown := set(names) - _ACTIVATIONS - {"", "none"}):
        fix = "skrl applies none for a name that it lacks: if it did so, pass --set activation=none."
        raise InputError(f"Unknown activation {min(unknown)!r} at {stated}. {fix} Else name the right one.")
    return names


def _clip(run: Run, config: Config, size: int) -> Bounds:
    if config:
        return run.bounds(size, "The config clips actions to them.", usual="-1,1")
    where = (
        "A deterministic model with `clip_actions`, or a Gaussian one with `clip_mean_actions`, clips to "
        f"those of the action space. For any other, give {NO_CLIP}."
    )
    return run.fact(settings.ACTION_BOUNDS, config["clip_actions"], where, NO_CLIP)


def _head(run: Run, tensors: SavedTensors, size: int) -> tuple[heads.Head, Actions]:
    config, log_std = run.config["models"][tensors.name], tensors["log_std_parameter"]
    if tensors.name == "q_network":
        return heads.QHead(), Actions(spaces.choices(size))
    kind = run.known(DISTRIBUTION, config["class"]) or ("gaussian" if log_std else None)
    where = "See the bases of its class: deterministic, categorical or multicategorical."
    kind = kind or run.fact(DISTRIBUTION, config["class"], where, possible=("deterministic", "categorical"))
    if "categorical" in kind:
        branches, are_logits = run.branches(size) if "multi" in kind else (), config["unnormalized_log_prob"]
        head = heads.CategoricalHead(branches=branches, are_logits=are_logits.flag(True))
        return head, Actions(spaces.choices(branches or size))
    # `clip_actions` clips a Gaussian's draws, and only `clip_mean_actions` its mean.
    draws = run.options.request.sample
    clips = config["clip_actions"].flag() and (draws or kind == "deterministic")
    clips_mean = config["clip_mean_actions"].flag(not config)
    bounded = Actions.within(size).clipped(_clip(run, config, size) if clips or clips_mean else None)
    if not (clips or clips_mean):
        run.leave_unused(settings.ACTION_BOUNDS, "the config does not clip this action")
    actions = bounded if clips or not draws else Actions.within(size)
    if kind == "deterministic":
        return heads.Head(), actions
    logs = [config["min_log_std"].get(float, -20), config["max_log_std"].get(float, 2)]
    limits = np.exp(logs).tolist() if config["clip_log_std"].flag(True) else None
    mean = [layers.Lambda(lambda x: bounded.apply(x, torch))] if clips_mean else []
    return heads.GaussianHead(*mean, spread=layers.Vector(log_std), is_log=True, std_range=limits), actions
