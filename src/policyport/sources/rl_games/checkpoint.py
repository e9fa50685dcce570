"""Where rl_games keeps its actor and normaliser, and where each config keeps the environment's clips."""

import math

import numpy as np
from torch import nn

from policyport.contract import settings, spaces
from policyport.contract.facts import as_typed
from policyport.contract.findings import note
from policyport.sources.rebuilding import heads, layers, networks
from policyport.sources.rebuilding.actions import Actions, Bounds
from policyport.sources.rebuilding.actor import Actor
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.keys import check_keys
from policyport.sources.rebuilding.normalizers import read_statistics
from policyport.sources.rebuilding.recurrent import Recurrent
from policyport.sources.rebuilding.run import AS_LIVE_OBJECT, COMMON_BOUNDS, NO_CLIP, NotRebuildable, Run
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.sources.rl_games import MU_ACTIVATION, RESCALE, keys
from policyport.steps.normalizer_choice import ask_for_statistics

_TRAINING_ONLY = (
    r"\w*optimizer|scaler|critic|assymetric_vf|central_val|reward_mean_std|amp_|env_state|last_mean|log_alpha"
    r"|model\.(value_mean_std|a2c_network\.(value\.|critic_|c_rnn|c_layer_norm|_disc_))"
)
_LOG_STD = ("continuous_a2c_logstd", "continuous_amp")  # the second is IsaacGymEnvs', and acts as the first
_MODELS = (*_LOG_STD, "continuous_a2c", "discrete_a2c", "multi_discrete_a2c", "soft_actor_critic")


def read(run: Run) -> SavedPolicy:
    tensors = SavedTensors.load(run.checkpoint, run.options.trust)
    normalizer = tensors.first("running_mean_std", "model.running_mean_std")  # up to 1.1, beside the model
    if tensors["running_mean_std"]:
        tensors["model.running_mean_std"].set_aside()
    policy = tensors.first("model", "actor")
    return SavedPolicy(tensors, policy, normalizer, read_statistics(normalizer), _TRAINING_ONLY)


def rebuild(run: Run, saved: SavedPolicy) -> Actor:
    network, config = saved.policy["a2c_network"], run.config
    run.require_stock_class(config["network.name"], ("actor_critic", "soft_actor_critic", "amp"))
    if (model := config["model.name"].get(settings.text, _MODELS[0])) not in _MODELS:
        raise NotRebuildable(f"{config['model.name']} is {model}, which is not read. {AS_LIVE_OBJECT}")
    check_keys(run, (keys.PARAMS, config), (keys.TASK, config.top["task.env"]))
    if unread := network.first("actor_cnn", "actor_mlp.linears"):
        raise NotRebuildable(f"{run.checkpoint} has {unread.name}, which is not read. {AS_LIVE_OBJECT}")
    if network or saved.statistics:
        run.expect(config["config.normalize_input"], settings.flag, saved.statistics is not None)
    elif config["config.normalize_input"].flag() and run.options.normalizer is None:
        why = "The config has `normalize_input`, but up to 1.6.1 rl_games does not save SAC's statistics."
        ask_for_statistics(run.options, why)
    if network:
        trunk = _trunk(run, network, "actor")
        head, actions = _gaussian(run, network, model) if network["mu"] else _categorical(run, network)
    else:
        trunk = networks.Trunk(_mlp(run, saved.policy["trunk"], activate_last=False))
        head, actions = _squashed(run, saved, layers.widths(trunk)[-1] // 2)
    whole = networks.ActorCritic(trunk, head, *_critic(run, saved) if run.wants("value") else ())
    clip = config["env.clip_observations"] or config.top["task.env.clipObservations"]
    if not config.origin:
        where = (
            "It is `clip_observations` in Isaac Lab's config, and `clipObservations` in IsaacGymEnvs' task."
        )
        run.fact(settings.CLIP_OBSERVATIONS, clip, where, "inf")
    masks = layers.widths(head) if config["config.use_action_masks"].flag() else []
    # SAC takes bytes as they are, and an environment that clips has made floats of them.
    scales_bytes = bool(network) and not clip
    is_recorded_as_bytes = getattr(run.options.recorded.get("obs"), "dtype", None) == np.uint8
    space = spaces.box((layers.input_width(whole),), "uint8" if is_recorded_as_bytes else "float32")
    return Actor(model, whole, space, actions, None, clip, masks, scales_bytes)


def _trunk(run: Run, tensors: SavedTensors, role: str) -> networks.Trunk:
    is_separate, rnn = bool(tensors.first("critic_mlp", "c_rnn")), run.config["network.rnn"]
    run.expect(run.config["network.separate"], settings.flag, is_separate)
    own, mlp = f"{role[0]}_" if is_separate else "", _mlp(run, tensors[f"{role}_mlp"])
    memory = Recurrent(tensors.first(f"{own}rnn.rnn", f"{own}rnn"), "critic_" if role == "critic" else "")
    if rnn["name"].value() == "identity":
        raise NotRebuildable(f"{rnn['name']} is identity, which is not read. {AS_LIVE_OBJECT}")
    if memory.rnn:
        run.need_config("a recurrent layer")
    if run.config.origin and rnn["name"].value("none") != memory.kind:
        raise run.mismatch(f"its rnn is {rnn['name'].value('none')}, but the weights show {memory.kind}")
    is_first = rnn["before_mlp"].flag()
    return networks.Trunk(
        *(nn.Identity(), memory, mlp) if is_first else (mlp, memory, None),
        norm=layers.norm(tensors[f"{own}layer_norm"]),
        skips_to_memory=rnn["concat_input"].flag() and not is_first,
        skips_past_memory=rnn["concat_output"].flag(),
    )


def _mlp(run: Run, tensors: SavedTensors, activate_last: bool = True) -> nn.Module:
    options, mlp = run.config["network.mlp"], nn.Sequential()
    if tensors:
        linears, where = layers.numbered(tensors), "It is `network.mlp.activation` in the training's config."
        names = run.activations(options["activation"], where, "elu", activate_last or len(linears) > 1)
        mlp = layers.mlp(linears, names, activate_last=activate_last)
    run.expect(
        options["units"],
        lambda units: list(map(int, units)),
        layers.widths(mlp)[: None if activate_last else -1],
    )
    return mlp


def _activation(stated: Config) -> nn.Module:
    return layers.activation(stated.get(settings.text, "none"))


def _categorical(run: Run, network: SavedTensors) -> tuple[heads.Head, Actions]:
    if run.config["network.space.continuous"]:
        raise run.mismatch("its actions are continuous, but the weights show discrete ones")
    logits = network["logits"]
    joined = layers.Branches(map(layers.linear, [logits[i] for i in logits] if logits[0] else [logits]))
    branches = layers.widths(joined) if logits[0] else []
    actions = Actions(spaces.choices(branches or layers.widths(joined)[0]))
    return heads.CategoricalHead(joined, branches=branches), actions


def _gaussian(run: Run, network: SavedTensors, model: str) -> tuple[heads.Head, Actions]:
    options, mean = run.config["network.space.continuous"], layers.linear(network["mu"])
    if run.config.origin and not options:
        raise run.mismatch("its actions are discrete, but the weights show continuous ones")
    sigma = layers.linear(network["sigma"]) if network["sigma.weight"] else layers.Vector(network["sigma"])
    spread = nn.Sequential(sigma, _activation(options["sigma_activation"]))
    after_mean, is_log = run.known(MU_ACTIVATION, options["mu_activation"]), model in _LOG_STD
    if not run.config.origin:
        where = "It is `network.space.continuous.mu_activation` in the training's config."
        after_mean = run.fact(MU_ACTIVATION, options["mu_activation"], where, "none", ("none", "tanh"))
        where = "It is log for the model continuous_a2c_logstd, and scalar for continuous_a2c."
        is_log = not run.needs_std or run.fact(settings.STD_TYPE, None, where, "log") == "log"
    head = heads.GaussianHead(mean, layers.activation(after_mean or "none"), spread=spread, is_log=is_log)
    # Isaac Lab makes its clip the action's bounds. IsaacGymEnvs has bounds of ±1, and clips afterwards.
    limit = run.config["env.clip_actions"].get(settings.positive, math.inf)
    actions = Actions.within(mean.out_features)
    if run.config["config.clip_actions"].flag(True):
        bounds = _rescaled_to(run, mean.out_features, limit)
        is_free = (run.is_set(settings.ACTION_BOUNDS) or not run.config.origin) and np.isinf(bounds[1]).all()
        actions, limit = actions if is_free else actions.rescaled(bounds), math.inf
    else:
        run.leave_unused(settings.ACTION_BOUNDS, "the config does not clamp and rescale")
    return head, actions.clipped(run.config.top["task.env.clipActions"].get(settings.positive, limit))


def _rescaled_to(run: Run, size: int, limit: float) -> Bounds:
    if run.config.origin:
        use = "rl_games rescales actions to them, but does not save them."
        return run.bounds(size, use, "-1,1", (-limit, limit) if math.isfinite(limit) else None, rescales=True)
    # Not even the environment shows whether they are used.
    where = (
        "rl_games clamps actions and rescales them to those of the environment's action space. If the config "
        f"has `clip_actions: False`, give {NO_CLIP}."
    )
    space = run.options.env.action_space if run.options.env else None
    shown = [as_typed((space.low, space.high))] if isinstance(space, spaces.Box) else COMMON_BOUNDS
    stated = run.config["env.clip_actions"]
    return run.fact(settings.ACTION_BOUNDS, stated, where, shown[0], (*shown, NO_CLIP))


def _squashed(run: Run, saved: SavedPolicy, size: int) -> tuple[heads.Head, Actions]:
    where = "It is `network.log_std_bounds` in the training's config."
    limits = run.log_std_bounds(run.config["network.log_std_bounds"], where, "-5,2")
    why = "Up to 1.6.1, SAC clamps the log std to its bounds. From 1.6.5 it squeezes it with a tanh."
    is_squeezed = run.needs_std and run.is_from_release("1.6.5", why, "1.6.5", earlier="1.6.1")
    std = heads.log_std_between(*limits) if is_squeezed else lambda spread: spread.clamp(*limits).exp()
    low, high = run.bounds(size, "rl_games clips actions to them, but does not save them.", "-1,1")
    if _is_rescaled(run, saved, is_unit=bool(np.all(low == -1) and np.all(high == 1))):
        actions = Actions.within(size, 1).rescaled((low, high))
        return heads.SquashedHead(std, actions.log_scale), actions
    return heads.SquashedHead(std), Actions.within(size, 1).clipped((np.min(low), np.max(high)))


def _is_rescaled(run: Run, saved: SavedPolicy, is_unit: bool) -> bool:
    """Return whether SAC's action is mapped to its bounds. Each player up to 1.6.5 only clips it."""
    why = "From 1.6.5, training maps SAC's actions to their bounds."
    if is_unit or run.is_set(RESCALE):
        return bool(run.known(RESCALE))
    if saved.tensors["log_alpha"]:  # which is saved only after 1.6.5
        where = f"{why} Some later players do so too, and others only clip them."
        return run.facts.settle(RESCALE, where, "true", settings.YES_OR_NO)
    text = f"Actions are clipped to their bounds, as rl_games' player does. {why}"
    run.findings.append(note("acts-as-the-player", text, f"To act as that training did, pass {RESCALE}."))
    return False


def _critic(run: Run, saved: SavedPolicy) -> tuple[networks.Trunk | None, nn.Module]:
    network = saved.policy["a2c_network"]
    run.need_critic(network["value"] and not run.config["config.central_value_config"])
    last = layers.linear(network["value"])
    run.need_critic(last.out_features == 1)
    scale = read_statistics(saved.tensors.first("model.value_mean_std", "reward_mean_std"))
    trunk = _trunk(run, network, "critic") if network.first("critic_mlp", "c_rnn") else None
    return trunk, nn.Sequential(
        last, _activation(run.config["network.value_activation"]), layers.Denormalize(scale)
    )
