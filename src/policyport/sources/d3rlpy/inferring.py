"""The config behind bare weights: sizes from the tensors, and the rest from --set or d3rlpy's defaults."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import d3rlpy

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.settings import ACTION_BOUNDS, action_box
from policyport.sources.base import Options
from policyport.sources.d3rlpy.checkpoint import CONFIG_FILE, Checkpoint
from policyport.sources.d3rlpy.options import ACTIVATION, ALGORITHM, FLEXIBILITY, QUANTILES, SCALER

WITH_CONFIG = f"Pass the run's {CONFIG_FILE} as --config, or a file from `save`."
# The networks that each factory makes, of which an algorithm has at least one.
_MADE_BY = {
    "encoder_factory": ("q_funcs", "imitator"),
    "actor_encoder_factory": ("policy",),
    "critic_encoder_factory": ("q_funcs",),
    "imitator_encoder_factory": ("vae_decoder",),
    "value_encoder_factory": ("value_func",),
}
_DEFAULT_QUANTILES = 32

Tensors = dict[str, Any]


def infer_config(saved: Checkpoint, options: Options) -> tuple[dict[str, Any], str]:
    """Returns the config as d3rlpy would have written it, and a warning of what was assumed."""
    settings, kind = options.settings, _config_class(saved, options)
    fields = {field.name for field in dataclasses.fields(kind)}
    is_discrete = kind().create().get_action_type() is d3rlpy.ActionSpace.DISCRETE
    # The critics of an ensemble are alike, so the first stands for all.
    networks = {
        name: {key.removeprefix("0."): x for key, x in found.items()}
        for name, found in saved.networks.items()
    }
    critic, activation = networks.get("q_funcs", {}), ACTIVATION.read(settings) or "relu"
    actions = _action_size(networks, options)
    params: dict[str, Any] = {
        field: _encoder(networks[next((x for x in names if x in networks), names[0])], activation)
        for field, names in _MADE_BY.items()
        if field in fields
    }
    params["policy_type"] = "stochastic" if "_mu.weight" in networks.get("imitator", ()) else "deterministic"
    params["share_encoder"] = False  # a shared one is saved with each network that uses it
    if critic:
        params["n_critics"] = len({key.partition(".")[0] for key in saved.networks["q_funcs"]})
        params["q_func_factory"] = _q_function(critic, actions if is_discrete else 1, options)
    if flexibility := FLEXIBILITY.read(settings):
        if FLEXIBILITY.name not in fields:
            raise InputError(f"{kind.__name__} has no {FLEXIBILITY.name}. Leave that out of --set.")
        params[FLEXIBILITY.name] = flexibility
    if bounds := ACTION_BOUNDS.read(settings):
        if is_discrete:
            raise InputError("--set action_bounds does not apply to discrete actions. Leave it out.")
        box = action_box((actions,), bounds)
        params["action_scaler"] = _typed("min_max", minimum=box.low.tolist(), maximum=box.high.tolist())
    params["observation_scaler"] = _typed(SCALER.read(settings) or "none")
    shape = _observation_shape(
        critic or networks["imitator"], actions * bool(critic and not is_discrete), options
    )
    assumed = {
        f"the activation relu ({ACTIVATION})": ACTIVATION.name not in settings,
        "no observation scaler (--normalizer)": options.normalizer is None and SCALER.name not in settings,
        f"no action scaler ({ACTION_BOUNDS})": not (is_discrete or bounds),
        f"{actions} actions and no quantiles ({QUANTILES})": is_discrete
        and _counts_by_critic(networks, options),
        f"the default gate ({FLEXIBILITY})": FLEXIBILITY.name in fields and not flexibility,
        "d3rlpy's defaults for what the tensors do not show": True,
    }
    listed = "; ".join(fact for fact, is_assumed in assumed.items() if is_assumed)
    warning = (
        f"{saved.file.name} holds only weights. Assumed {listed}. Verification cannot tell whether "
        f"training used the same. To be sure, pass the run's {CONFIG_FILE} as --config."
    )
    params |= any_optimizers(fields)
    config = _typed(kind.get_type(), **{name: value for name, value in params.items() if name in fields})
    return {"observation_shape": shape, "action_size": actions, "config": config}, warning


def any_optimizers(fields: Iterable[str]) -> dict[str, Any]:
    """Acting needs no optimiser, and one of the user's own would not be registered."""
    return {name: _typed("adam") for name in fields if name.endswith("optim_factory")}


def names_config(given: str, kind: Any) -> bool:
    """Whether `given` is the algorithm's class, its config's, or its type in a saved config."""
    spellings = (kind.__name__.lower().removesuffix("config"), kind.get_type())
    return given.lower().removesuffix("config") in spellings


def _config_class(saved: Checkpoint, options: Options) -> Any:
    if "transformer" in saved.networks:
        raise InputError(
            f"{saved.file} holds only weights, which do not show a transformer's heads. {WITH_CONFIG}"
        )
    known: dict[str, Any] = {
        name.removesuffix("Config"): kind
        for name, kind in vars(d3rlpy.algos).items()
        if name.endswith("Config") and isinstance(kind, type) and "Random" not in name
        if not issubclass(kind, d3rlpy.algos.TransformerConfig)
    }
    given = ALGORITHM.read(options.settings) or ""
    for kind in known.values():
        if names_config(given, kind):
            return kind
    problem = (
        f"d3rlpy has no algorithm {given}" if given else f"{saved.file} holds only weights, from `save_model`"
    )
    raise InputError(
        f"{problem}. {WITH_CONFIG} Or pass --set algorithm=, one of: {', '.join(sorted(known))}."
    )


def _typed(kind: str, **params: Any) -> dict[str, Any]:
    return {"type": kind, "params": params}


def _encoder(network: Tensors, activation: str) -> dict[str, Any]:
    """Each layer is followed by its activation, any norms, and any dropout, which shifts the numbering."""
    is_pixel = "_encoder._cnn_layers.0.weight" in network
    prefix = "_encoder._cnn_layers." if is_pixel else "_encoder._layers."
    weights = {
        int(key.split(".")[2]): x
        for key, x in network.items()
        if key.startswith(prefix) and key.endswith(".weight")
    }
    layers = sorted(index for index, x in weights.items() if x.ndim > 1)
    norms = len(weights) // len(layers) - 1
    has_batch_norm = any(key.startswith(prefix) and key.endswith("running_mean") for key in network)
    has_dropout = len(layers) > 1 and layers[1] > 2 + norms
    shared = {
        "activation": activation,
        "use_batch_norm": has_batch_norm,
        "dropout_rate": 0.0 if has_dropout else None,
    }
    if is_pixel:  # the tensors do not show strides, so only the default filters can fit
        return _typed("pixel", feature_size=len(network["_encoder._last_layers.0.weight"]), **shared)
    widths = [len(weights[index]) for index in layers]
    return _typed("vector", hidden_units=widths, use_layer_norm=norms > has_batch_norm, **shared)


def _actor_head(networks: dict[str, Tensors]) -> Any:
    names = (
        (name, f"{head}.weight") for name in ("vae_decoder", "policy", "imitator") for head in ("_mu", "_fc")
    )
    return next((networks[name][key] for name, key in names if key in networks.get(name, ())), None)


def _counts_by_critic(networks: dict[str, Tensors], options: Options) -> bool:
    """Whether nothing says if a critic's outputs are actions, or several quantiles of each."""
    has_env = options.env and isinstance(options.env.action_space, spaces.Discrete)
    is_said = has_env or QUANTILES.name in options.settings or _actor_head(networks) is not None
    return not is_said and "_embed.weight" not in networks["q_funcs"]


def _action_size(networks: dict[str, Tensors], options: Options) -> int:
    if (head := _actor_head(networks)) is not None:
        return len(head)
    outputs, quantiles = len(networks["q_funcs"]["_fc.weight"]), QUANTILES.read(options.settings)
    if _counts_by_critic(networks, options) and outputs >= _DEFAULT_QUANTILES:
        raise InputError(
            f"The critic's {outputs} outputs may be actions, or quantiles of fewer actions. Pass --env or "
            f"{QUANTILES}, with 1 for a critic that has no quantiles."
        )
    if "_embed.weight" in networks["q_funcs"]:
        return outputs
    if not quantiles and options.env and isinstance(options.env.action_space, spaces.Discrete):
        return options.env.action_space.n
    return outputs // (quantiles or 1)


def _q_function(critic: Tensors, actions: int, options: Options) -> dict[str, Any]:
    if "_embed.weight" in critic:
        greedy = QUANTILES.read(options.settings) or _DEFAULT_QUANTILES
        return _typed("iqn", embed_size=critic["_embed.weight"].shape[1], n_greedy_quantiles=greedy)
    quantiles = len(critic["_fc.weight"]) // actions
    return _typed("qr", n_quantiles=quantiles) if quantiles > 1 else _typed("mean")


def _observation_shape(network: Tensors, action_inputs: int, options: Options) -> list[int]:
    if "_encoder._layers.0.weight" in network:
        return [network["_encoder._layers.0.weight"].shape[1] - action_inputs]
    shape = options.obs_shape or getattr(options.env and options.env.observation_space, "shape", None)
    if not shape or SCALER.name not in options.settings:
        raise InputError(
            "The weights do not show the size of their images, or whether pixels are divided by 255. "
            f"{WITH_CONFIG} Or pass --obs-shape or --env, and {SCALER} or =none."
        )
    return list(shape)
