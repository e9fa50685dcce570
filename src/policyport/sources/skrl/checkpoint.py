"""Where skrl keeps a policy and its preprocessor, and how it builds a model from a config."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from policyport.contract import settings, spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.sources.rebuilding import heads, layers, networks
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor, zero_row
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.convolutions import convolution
from policyport.sources.rebuilding.keys import check_keys
from policyport.sources.rebuilding.normalizers import read_statistics
from policyport.sources.rebuilding.run import LOG_STD_BOUNDS, NO_CLIP, Run
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.sources.skrl import CLIP_DRAWS, CLIP_MEAN, CLIP_THRESHOLD, DISTRIBUTION, OUTPUT, ROLES, keys

_TRAINING_ONLY = (
    r"value|critic|target|discriminator|amp_|\w*(optimizer|preprocessor)|policy\.value_"
    r"|policy\.(_m?g)?_log_std$"  # without `clip_log_std`, skrl 1 saves its log std under a second name
)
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
    if is_wanted and not (agent or is_new or run.options.is_normalizer) and _is_release_2(run):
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


def _is_release_2(run: Run) -> bool:
    why = f"The {_OLD} is the policy's in skrl 1, and the critic's in skrl 2."
    return run.is_from_release("2", f"{why} No config was found: --config FILE names one.", "1", earlier="1")


def _shown_release(run: Run, tensors: SavedTensors) -> int | None:
    """Give the major release, if a preprocessor shows it. skrl 2 renames a config's lone older one."""
    if tensors[_NEW]:
        return 2
    return 1 if tensors[_OLD] and run.config["agent"] and _NEW not in run.config["agent"] else None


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
    _check_config(run, role)
    policy = _model(run, saved, role)
    has_own_state = saved.tensors[_NEW] and _OLD in run.config["agent"]
    if len(policy.reads) > 1 and saved.tensors[_NEW]:
        raise InputError("This policy reads both observations and states. An export takes only one of them.")
    space = run.observation(policy.width, saved.statistics)
    with run.checking_sizes(space):
        size = policy(zero_row(space)).shape[-1]
    if run.wants("value"):
        run.need_critic(saved.tensors["value"] and run.config["models.value.network"])
        critic = networks.Trunk(_model(run, saved, "value"))
        run.need_critic(critic.before.reads == policy.reads or not has_own_state)
        value = layers.Denormalize(read_statistics(saved.tensors["value_preprocessor"]))
    head, actions = _head(run, saved, size)
    whole = networks.ActorCritic(networks.Trunk(policy), head, critic, value)
    return Actor(run.config["agent.class"].get(str, "agent"), whole, space, actions)


def _check_config(run: Run, role: str) -> None:
    models, agent = run.config["models"], run.config["agent"]
    roles = [name for name, model in models.parts().items() if model.parts()]
    is_shared = not models["separate"].flag(True)
    acting = [name for name in roles if is_shared or name == role or (name == "value" and run.wants("value"))]
    sections = dict.fromkeys(acting, keys.MODEL)
    others = " ".join([keys.MODELS.harmless, *roles])
    check_keys(run, (replace(keys.MODELS, harmless=others, sections=sections), models), (keys.AGENT, agent))


def _model(run: Run, saved: SavedPolicy, role: str) -> networks.Containers:
    """Build the model of `role`. A shared one has its first role's containers, and a last layer for each."""
    tensors = saved.tensors[role]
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
    saved.refuse_leftovers([x.name for x in (*hidden, last, tensors["log_std_parameter"])])
    where = "See the definition of the policy's model."
    names = run.activations(config["hidden_activation"], where, None, bool(hidden))
    stack = layers.mlp(hidden, names, activate_last=True)
    built.add("net", _expression(config["input_shape"], "STATES"), stack)
    run.expect(config["hiddens"], list, layers.widths(built))
    # Where it is left out, `output_activation` is tanh up to 1.2, whose stack is `net`, and none after that.
    is_stated = config["hiddens"] and ("output_activation" in config or tensors["net_container"])
    scale, function = config["output_scale"].value(1), config["output_activation"].value() or "identity"
    stated = f"{scale} * {function}({_expression(config['output_shape'], 'ACTIONS')})"
    built.set_output(last, run.known(OUTPUT) or (stated if is_stated else _output(run, config)))
    return built


def _expression(stated: Config, usual: str) -> str:
    """Read `input_shape` or `output_shape`. Up to 1.2 they may be members of an enum, and only set sizes."""
    return OUTPUT.parse(text) if isinstance(text := stated.value(), str) else usual


def _listed_layers(run: Run, tensors: SavedTensors, config: Config, names: Sequence[str]) -> nn.Sequential:
    """Build layers listed as widths or `{kind: options}`. All but `flatten` get an activation of `names`."""
    stack, stated = nn.Sequential(), list(config.parts().values())
    for layer, after in zip(stated, layers.activations(names, len(stated)), strict=True):
        kind, options = next(iter(layer.parts().items()), (str(layer.value()), layer))
        if (kind := kind.lower()) == "flatten":
            start, end = options.first("start_dim", "0"), options.first("end_dim", "1")
            stack.append(nn.Flatten(start.get(int, 1), end.get(int, -1)))
            continue
        if not (saved := tensors[len(stack)]):
            where = f"{'.'.join(config.path)}{config.line}"
            raise run.mismatch(
                f"with their activations, {where} put a layer at {saved.name}, which the weights lack"
            )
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
    names = run.known(settings.ACTIVATION, stated) or ("",)
    if run.is_set(settings.ACTIVATION):
        return run.named_activations(names, stated)
    if len(names) > 1 and not stated.is_list:  # to skrl, that text is one name
        names = (stated.value(),)
    if unknown := set(names) - _ACTIVATIONS - {"", "none"}:
        fix = "skrl applies none for a name that it lacks: if it did so, pass --set activation=none."
        raise InputError(
            f"{stated} is the unknown activation {min(unknown)!r}. {fix} Else name the right one."
        )
    return names


def _bounded(run: Run, config: Config, size: int, clips: bool | None) -> Actions:
    """Give the action with its clip. `clips` is what is known of that, or None where nothing is."""
    if clips is None:
        where = (
            "A deterministic model with `clip_actions`, or a Gaussian one with `clip_mean_actions`, clips to "
            f"those of the action space. For any other, give {NO_CLIP}."
        )
        return Actions.within(size).clipped(run.fact(settings.ACTION_BOUNDS, config, where, NO_CLIP))
    if not clips:
        run.leave_unused(settings.ACTION_BOUNDS, "the model does not clip this action")
        return Actions.within(size)
    return Actions.within(size).clipped(run.bounds(size, "The model clips actions to them.", usual="-1,1"))


def _head(run: Run, saved: SavedPolicy, size: int) -> tuple[heads.Head, Actions]:
    config, log_std = run.config["models"][saved.policy.name], saved.policy["log_std_parameter"]
    if saved.policy.name == "q_network":
        return heads.QHead(), Actions(spaces.choices(size))
    if not log_std:
        where = "See the bases of its class: deterministic, categorical or multicategorical."
        kind = run.fact(DISTRIBUTION, config["class"], where, possible=("deterministic", "categorical"))
    elif run.needs_std and not config:
        where = "See the bases of its class: gaussian or multivariategaussian."
        kind = run.fact(DISTRIBUTION, config["class"], where, "gaussian")
    else:
        kind = run.known(DISTRIBUTION, config["class"]) or "gaussian"
    if "categorical" in kind:
        branches, are_logits = run.branches(size) if "multi" in kind else (), config["unnormalized_log_prob"]
        head = heads.CategoricalHead(branches=branches, are_logits=are_logits.flag(True))
        return head, Actions(spaces.choices(branches or size))
    if kind == "deterministic":
        clips = run.known(CLIP_DRAWS, config["clip_actions"])
        return heads.Head(), _bounded(run, config, size, bool(clips) if config else clips)
    return _gaussian(run, saved, size, is_multivariate=kind != "gaussian")


def _gaussian(run: Run, saved: SavedPolicy, size: int, is_multivariate: bool) -> tuple[heads.Head, Actions]:
    """Build a Gaussian head. `clip_actions` clips its draws, and only `clip_mean_actions` its mean."""
    config, release = run.config["models.policy"], _shown_release(run, saved.tensors)
    draws, where = run.options.request.sample, "It is an argument of the model's mixin."
    clips_draws = draws and _clips_draws(run, release)
    clips_mean = run.known(CLIP_MEAN, config["clip_mean_actions"])
    if config:
        clips_mean = bool(clips_mean) and release != 1  # which does not know that option
    elif draws:
        clips_mean = run.fact(CLIP_MEAN, config["clip_mean_actions"], where, "false")
    bounded = _bounded(run, config, size, clips_draws or clips_mean)
    mean = [] if clips_mean is False else [layers.Lambda(lambda x: bounded.apply(x, torch))]

    if not config or run.is_set(LOG_STD_BOUNDS):
        where = f"They are `min_log_std` and `max_log_std` of the model's mixin, or {NO_CLIP} if it has none."
        logs = run.log_std_bounds(config["log_std_bounds"], where, "-20,2")
    elif config["clip_log_std"].flag(True):
        logs = config["min_log_std"].get(float, -20), config["max_log_std"].get(float, 2)
    else:
        logs = -math.inf, math.inf
    spread = nn.Sequential(layers.Vector(saved.policy["log_std_parameter"]))
    power = 2 if is_multivariate and run.needs_std and _draws_with_variance(run, release) else 1
    if power != 1:
        spread.append(layers.Lambda(lambda log_std: power * log_std))
    limits = np.exp(power * np.array(logs)).tolist() if np.isfinite(logs).any() else None
    head = heads.GaussianHead(*mean, spread=spread, is_log=True, std_range=limits)
    return head, bounded if clips_draws or not draws else Actions.within(size)


def _draws_with_variance(run: Run, release: int | None) -> bool:
    why = "Up to 2.1.0, a multivariate Gaussian draws with the square of its std. From 2.1.1 it does not."
    return release == 1 or not run.is_from_release("2.1.1", why, "2.1.1", earlier="2.1.0")


def _clips_draws(run: Run, release: int | None) -> bool:
    models = run.config["models"]
    stated = models["policy.clip_actions"]
    if not models or run.is_set(CLIP_DRAWS):
        return run.fact(CLIP_DRAWS, stated, "It is an argument of the model's mixin.", "false")
    ours, theirs = stated.flag(), models["value.clip_actions"].flag()
    if ours == theirs or models["separate"].flag(True) or release == 2:
        return ours
    why = "Up to 1.4.1, a shared model clips its draws by the `clip_actions` of its value, not of its policy."
    return ours if run.is_from_release("1.4.2", why, "1.4.3", earlier="1.4.1") else theirs
