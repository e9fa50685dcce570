"""The config behind bare weights: sizes from the tensors, while the rest are facts to settle."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import d3rlpy

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.settings import ACTION_BOUNDS, NORMALIZER, Setting, action_box
from policyport.sources.base import Options
from policyport.sources.d3rlpy import (
    ACTION_SAMPLES,
    ACTIVATION,
    ACTIVATIONS,
    ALGORITHM,
    FLEXIBILITY,
    QUANTILES,
    SCALER,
)
from policyport.sources.d3rlpy.checkpoint import CONFIG_FILE, Checkpoint

WITH_CONFIG = f"Pass the run's {CONFIG_FILE} as --config, or a file from `save`."
# The networks that each factory makes, of which an algorithm has at least one.
_MADE_BY = {
    "encoder_factory": ("q_funcs", "imitator"),
    "actor_encoder_factory": ("policy",),
    "critic_encoder_factory": ("q_funcs",),
    "imitator_encoder_factory": ("vae_decoder",),
    "value_encoder_factory": ("value_func",),
}
SCALER_UNKNOWN = f"Weights from `save_model` do not hold the config's `observation_scaler`. {WITH_CONFIG}"
_PICK_AMONG_DRAWS = ("bcq", "bear", "crr")
_IN_CONFIG = f"Weights from `save_model` do not say it: see the algorithm's config. {WITH_CONFIG}"
_SCALED_TO = f"They are those of its MinMaxActionScaler, and -1,1 without one. {WITH_CONFIG}"

Tensors = dict[str, Any]


def infer_config(saved: Checkpoint, options: Options) -> dict[str, Any]:
    """Give the config as d3rlpy would have written it."""
    facts, kind = options.facts, _config_class(saved, options)
    fields = {field.name for field in dataclasses.fields(kind)}
    is_discrete = kind().create().get_action_type() is d3rlpy.ActionSpace.DISCRETE
    # The critics of an ensemble are alike, so the first stands for all.
    networks = {
        name: {key.removeprefix("0."): x for key, x in found.items()}
        for name, found in saved.networks.items()
    }
    critic = networks.get("q_funcs", {})
    activation = facts.settle(ACTIVATION, _IN_CONFIG, "relu", ACTIVATIONS)
    actions = _action_size(networks, options)
    params: dict[str, Any] = {}
    for field in filter(fields.__contains__, _MADE_BY):
        name = next((x for x in _MADE_BY[field] if x in networks), _MADE_BY[field][0])
        modules = [module.removeprefix("0.") for module in saved.modules[name]]
        params[field] = _encoder(networks[name], modules, activation)
    params["policy_type"] = "stochastic" if "_mu.weight" in networks.get("imitator", ()) else "deterministic"
    params["share_encoder"] = False  # a shared one is saved with each network that uses it
    if critic:
        params["n_critics"] = len({key.partition(".")[0] for key in saved.networks["q_funcs"]})
        params["q_func_factory"] = _q_function(critic, actions if is_discrete else 1, options)
    params |= _acting_parameters(kind, options)
    if not is_discrete:
        box = action_box((actions,), facts.settle(ACTION_BOUNDS, _SCALED_TO, "-1,1", ("-1,1", "-2,2")))
        if not spaces.same_bounds(box, spaces.box(box.shape, low=-1, high=1)):
            params["action_scaler"] = _typed("min_max", minimum=box.low.tolist(), maximum=box.high.tolist())
    elif ACTION_BOUNDS.name in options.settings:
        raise InputError("--set action_bounds does not apply to discrete actions. Leave it out.")
    action_inputs = actions if critic and not is_discrete else 0
    shape = _observation_shape(critic or networks["imitator"], action_inputs, options)
    scaler = SCALER.read(options.settings) or "none"
    if len(shape) > 1:
        scaler = facts.settle(SCALER, _IN_CONFIG, "pixel", ("pixel", "none"))
    params["observation_scaler"] = _typed(scaler)
    params |= any_optimizers(fields)
    config = _typed(kind.get_type(), **{name: value for name, value in params.items() if name in fields})
    return {"observation_shape": shape, "action_size": actions, "config": config}


def _acting_parameters(kind: Any, options: Options) -> dict[str, Any]:
    """Settle the numbers in a config that change how some algorithms act."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    is_flexible, draws = FLEXIBILITY.name in defaults, kind.get_type() in _PICK_AMONG_DRAWS
    acts_by: dict[Setting[Any], bool] = {FLEXIBILITY: is_flexible, ACTION_SAMPLES: draws}
    found = {}
    for setting, is_used in acts_by.items():
        if is_used:
            found[setting.name] = options.facts.settle(setting, _IN_CONFIG, defaults[setting.name])
        elif setting.name in options.settings:
            raise InputError(f"{kind.__name__} has no {setting.name} to act by. Leave that out of --set.")
    return found


def any_optimizers(fields: Iterable[str]) -> dict[str, Any]:
    """Name Adam for every optimiser: acting needs none, and the user's own would not be registered."""
    return {name: _typed("adam") for name in fields if name.endswith("optim_factory")}


def names_config(given: str, kind: Any) -> bool:
    """Say whether `given` is the algorithm's class, its config's, or its type in a saved config."""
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
    listed = ", ".join(sorted(known))
    if ALGORITHM.name not in options.settings:  # nothing stands in for it, so ask what every algorithm needs
        options.facts.settle(ACTIVATION, _IN_CONFIG, "relu")
        options.facts.settle(NORMALIZER, SCALER_UNKNOWN, False)
        has_mean = any("_mu.weight" in saved.networks.get(name, ()) for name in ("policy", "vae_decoder"))
        if has_mean or "targ_policy" in saved.networks:
            options.facts.settle(ACTION_BOUNDS, _SCALED_TO, "-1,1")
    given = options.facts.settle(ALGORITHM, f"{_IN_CONFIG} It is one of: {listed}.")
    for kind in known.values():
        if names_config(given, kind):
            return kind
    raise InputError(
        f"d3rlpy has no algorithm {given}. {WITH_CONFIG} Or pass --set algorithm=, one of: {listed}."
    )


def _typed(kind: str, **params: Any) -> dict[str, Any]:
    return {"type": kind, "params": params}


def _encoder(network: Tensors, modules: list[str], activation: str) -> dict[str, Any]:
    """Infer an encoder from the numbering of its layers, which activations, norms and dropout shift."""
    is_pixel = "_encoder._cnn_layers.0.weight" in network
    prefix = "_encoder._cnn_layers." if is_pixel else "_encoder._layers."
    tensors = {key: x for key, x in network.items() if key.startswith(prefix)}
    weights = {int(key.split(".")[2]): x for key, x in tensors.items() if key.endswith(".weight")}
    layers = sorted(index for index, x in weights.items() if x.ndim > 1)
    norms = len(weights) // len(layers) - 1
    has_batch_norm = any(key.endswith("running_mean") for key in tensors)
    has_dropout = len(layers) > 1 and layers[1] > 2 + norms
    last = "_encoder._last_layers." if is_pixel else prefix
    places = [int(name.split(".")[2]) for name in modules if name.startswith(last)]
    after_last_layer = max(places, default=-1) - (0 if is_pixel else layers[-1])
    shared = {
        "activation": activation,
        "exclude_last_activation": after_last_layer == norms + has_dropout,
        "use_batch_norm": has_batch_norm,
        "dropout_rate": 0.0 if has_dropout else None,
    }
    if is_pixel:  # the tensors do not show strides, so only the default filters can fit
        return _typed("pixel", feature_size=len(network["_encoder._last_layers.0.weight"]), **shared)
    widths = [len(weights[index]) for index in layers]
    return _typed("vector", hidden_units=widths, use_layer_norm=norms > has_batch_norm, **shared)


def _action_size(networks: dict[str, Tensors], options: Options) -> int:
    for name in ("vae_decoder", "policy", "imitator"):
        for head in ("_mu.weight", "_fc.weight"):
            if head in networks.get(name, ()):
                return len(networks[name][head])
    outputs = len(networks["q_funcs"]["_fc.weight"])
    if "_embed.weight" in networks["q_funcs"]:
        return outputs
    space = options.env.action_space if options.env else None
    if QUANTILES.name not in options.settings and isinstance(space, spaces.Discrete):
        return space.n
    possible = [n for n in range(1, outputs // 2 + 1) if outputs % n == 0]  # each leaves two actions or more
    if len(possible) < 2:
        return outputs // (QUANTILES.read(options.settings) or 1)
    where = (
        f"The critic's {outputs} outputs may be actions, or quantiles of fewer actions: --env shows it too."
    )
    return outputs // options.facts.settle(QUANTILES, where, 1, possible)


def _q_function(critic: Tensors, actions: int, options: Options) -> dict[str, Any]:
    if "_embed.weight" in critic:
        greedy = options.facts.settle(QUANTILES, f"For IQN it is `n_greedy_quantiles`. {WITH_CONFIG}", 32)
        return _typed("iqn", embed_size=critic["_embed.weight"].shape[1], n_greedy_quantiles=greedy)
    quantiles = len(critic["_fc.weight"]) // actions
    return _typed("qr", n_quantiles=quantiles) if quantiles > 1 else _typed("mean")


def _observation_shape(network: Tensors, action_inputs: int, options: Options) -> list[int]:
    if "_encoder._layers.0.weight" in network:
        return [network["_encoder._layers.0.weight"].shape[1] - action_inputs]
    shape = options.obs_shape or getattr(options.env and options.env.observation_space, "shape", None)
    if not shape:
        raise InputError(
            f"The weights do not show the size of their images. {WITH_CONFIG} Or pass --obs-shape or --env."
        )
    return list(shape)
