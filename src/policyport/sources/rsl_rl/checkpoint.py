"""Where each release of rsl_rl keeps its actor, its normaliser and its head."""

import math
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from policyport.contract import settings, spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import as_typed
from policyport.contract.findings import left_to_user
from policyport.sources.rebuilding import convolutions, heads, layers, networks
from policyport.sources.rebuilding.actions import Actions, Bounds
from policyport.sources.rebuilding.actor import Actor
from policyport.sources.rebuilding.keys import check_keys
from policyport.sources.rebuilding.normalizers import read_statistics
from policyport.sources.rebuilding.recurrent import Recurrent
from policyport.sources.rebuilding.run import Run
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.sources.rsl_rl import DISTRIBUTION, STD_RANGE, keys

_TRAINING_ONLY = r"\w*(optimizer|critic|teacher|rnd_|discriminator|amp_|privileged_obs|alpha|return|infos)"
_STOCK = ("ActorCritic", "ActorCriticRecurrent", "ActorCriticCNN", "MLPModel", "RNNModel", "CNNModel")
_STUDENTS = ("StudentTeacher", "StudentTeacherRecurrent")
_STDS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")


class _Model:
    """This locates the actor, student or critic: from 4.0 a model, and before that part of one policy."""

    def __init__(self, run: Run, tensors: SavedTensors, role: str = "") -> None:
        has_student = tensors.first("student_state_dict", "model_state_dict.student")
        role = role or ("student" if has_student else "actor")
        is_old = bool(tensors["model_state_dict"])
        self.run, self.role, self.prefix = run, role, f"{role}_" if is_old else ""
        self.tensors = tensors.first("model_state_dict", f"{role}_state_dict")
        self.config = run.config["policy" if is_old else role]
        self.mlp, self.cnns = self.tensors.first(role, "mlp"), self.tensors[f"{self.prefix}cnns"]
        self.rnn = self.tensors[f"memory_{role[0]}.rnn" if is_old else "rnn.rnn"]
        outside = ("critic_", "privileged_") if role == "critic" else ("",)
        self.outside = tensors.first(*(f"{name}obs_norm_state_dict" for name in outside))  # in 2.x
        self.normalizer = self.outside or self.tensors[f"{self.prefix}obs_normalizer"]
        self.groups = run.config["obs_groups"]["policy" if is_old and role != "critic" else role].value([])
        given = run.given_observation()
        if not (self.groups or is_old) and isinstance(given, spaces.Dict) and role in given.spaces:
            self.groups = [role]  # which rsl_rl prefers to `policy`

    def check_config(self) -> None:
        """Ask about a class or an option that is not rsl_rl's own."""
        named = self.config["class_name"] or self.run.config["runner.policy_class_name"]  # as 1.0 has it
        self.run.require_stock_class(named, (*_STOCK, *_STUDENTS))
        self.run.require_stock_class(self.config["network_cfg.class_name"], ("MLP", "ResidualMLP"))
        own = keys.of_runner(self.config.path[-1], keys.POLICY if self.prefix else keys.MODEL)
        check_keys(self.run, (own, self.run.config))

    def trunk(self) -> tuple[networks.Trunk, spaces.Space]:
        memory = Recurrent(self.rnn, "critic_" if self.role == "critic" else "")
        is_residual, network = bool(self.mlp["input_norm"]), self.config["network_cfg.class_name"]
        if network.get(settings.class_name, "") == ("MLP" if is_residual else "ResidualMLP"):
            raise self.run.mismatch(f"it names {network.value()}, but the weights are of another network")
        body = layers.residual_mlp(self.mlp) if is_residual else self._mlp()
        if (kind := self.config["class_name"].get(settings.class_name, "")) in (*_STOCK, *_STUDENTS):
            self.run.expect(self.config["rnn_type"] if memory.rnn else None, str.lower, memory.kind)
            if bool(re.search("RNN|Recurrent", kind)) != bool(memory.rnn):
                raise self.run.mismatch(f"it names {kind}, but the weights' recurrent layer is {memory.kind}")
        width = None if self.cnns else layers.input_width(memory, body)
        space = self.run.observation_groups(self.groups, width)
        return networks.Trunk(networks.Joined(dict(self._encoders(space))), memory, body), space

    def _mlp(self) -> nn.Module:
        # With a `network_cfg`, the model's own `hidden_dims` and `activation` are not used.
        network, linears = self.config["network_cfg"], layers.numbered(self.mlp)
        options = network if network and not self.prefix else self.config
        if options is network:
            names = self.run.known(settings.ACTIVATION, network["activation"]) or ("elu",)
            last = network["last_activation"].get(settings.text, "identity")
        else:
            names, last = self._activations(len(linears) > 1), "identity"
        if len(names) == len(linears) > 1:  # the user has named one for the last layer too
            names, last = names[:-1], names[-1]
        mlp = layers.mlp(linears, names).append(layers.activation(last))
        first, stated = layers.input_width(mlp), options[f"{self.prefix}hidden_dims"]
        hidden = layers.widths(mlp)[:-1]
        self.run.expect(stated, lambda sizes: [first if x == -1 else x for x in sizes], hidden)
        return mlp

    def _activations(self, has_hidden: bool) -> tuple[str, ...]:
        where = "It is `activation` in the training's config of the policy."
        if not self.prefix:
            where += " If its `network_cfg` has a `last_activation`, name one for each layer, with that last."
        names = self.run.activations(self.config["activation"], where, "elu", has_hidden)
        # From 2.0, the policy's own section names its class.
        if "crelu" not in names or not self.prefix or self.config["class_name"]:
            return names
        why = "crelu is ReLU in rsl_rl 1.0, and CELU later."
        if self.run.is_set(settings.ACTIVATION):
            raise InputError(f"{why} Pass --set activation=relu, or celu.")
        return self.run.facts.settle(settings.ACTIVATION, why, possible=("relu", "celu"))

    def _encoders(self, space: spaces.Space) -> Iterator[tuple[spaces.KeyPath, nn.Module]]:
        is_shared = self.role == "critic" and self.run.config["algorithm.share_cnn_encoders"].flag()
        owner = self.run.config["actor"] if is_shared else self.config
        for group in self.cnns:
            self.run.need_config("a CNN")
            config = owner.first(f"{self.prefix}cnn_cfg.{group}", f"{self.prefix}cnn_cfg")
            path = (group,) if isinstance(space, spaces.Dict) else ()
            yield path, convolutions.encoder(self.cnns[group], config, space, path)


def read(run: Run) -> SavedPolicy:
    tensors = SavedTensors.load(run.checkpoint, run.options.trust)
    model = _Model(run, tensors)
    others = r"critic|memory_c\.|teacher|memory_t\." if model.role == "student" else r"critic|memory_c\."
    training_only = rf"{_TRAINING_ONLY}|model_state_dict\.({others})"
    return SavedPolicy(
        tensors, model.tensors, model.normalizer, read_statistics(model.normalizer), training_only
    )


def rebuild(run: Run, saved: SavedPolicy) -> Actor:
    model = _Model(run, saved.tensors)
    sizes = [key for key in model.config.parts() if key.endswith("hidden_dims")]
    if run.config.origin and not (model.config and (not sizes or f"{model.prefix}hidden_dims" in sizes)):
        raise run.mismatch(f"it does not describe the {model.role} of this release")
    model.check_config()
    # The newer switch counts where it stands at all, even as the `{}` that Isaac Lab writes for none.
    is_new = not model.outside and (key := f"{model.prefix}obs_normalization") in model.config
    switch = model.config[key] if is_new else run.config["empirical_normalization"]
    run.expect(switch, settings.flag, bool(model.normalizer))
    (trunk, space), critic = model.trunk(), None
    if run.wants("value"):
        other = _Model(run, saved.tensors, "critic")
        is_idle = other.outside and not other.outside["_mean"].take().any()  # 2.x then gives it the actor's
        run.need_critic(other.mlp and other.groups == model.groups)
        run.need_critic(is_idle or saved.normalizes_like(other.normalizer))
        other.check_config()
        critic = other.trunk()[0]
    head, actions = _head(run, model, layers.widths(trunk)[-1])
    actions = actions.clipped(run.config["clip_actions"].get(settings.positive, None))
    if not run.config.origin:  # rsl_rl itself clips nothing
        run.findings.append(left_to_user("environment-clips", "any clip that the environment applies"))
    return Actor(model.role, networks.ActorCritic(trunk, head, critic), space, actions)


def _distribution(run: Run, model: _Model) -> str:
    stated, is_doubled = model.config["distribution_cfg.class_name"], model.config["state_dependent_std"]
    if model.tensors.first("distribution.range_scale", *_STDS):
        shown = "gaussian" if model.tensors.first(*_STDS) else "squashedgaussian"
        run.expect(stated, DISTRIBUTION.parse, shown)
        run.expect(is_doubled, settings.flag, False)
        return shown
    # With no tensor for the std, the last layer gives the mean alone, or is twice as wide.
    has_std = bool(model.prefix) or model.config["stochastic"].flag()  # as every policy has before 4.0
    if model.config and not (model.config["distribution_cfg"] or run.is_set(DISTRIBUTION)):
        if is_doubled.flag():
            return "heteroscedasticgaussian"
        if not has_std:
            return "none"
        if is_doubled:
            raise run.mismatch("state_dependent_std is false, but the weights hold no std")
    where = (
        "The checkpoint has no std of its own. With `none`, that layer is the action. With "
        "`heteroscedasticgaussian` (state_dependent_std) or `beta`, it is twice as wide."
    )
    return run.fact(DISTRIBUTION, stated, where, possible=("none", "heteroscedasticgaussian", "beta"))


def _head(run: Run, model: _Model, width: int) -> tuple[heads.Head, Actions]:
    kind, options = _distribution(run, model), model.config["distribution_cfg"]
    if kind == "beta":
        where = "It is `action_range` in the config of the Beta distribution."
        bounds: Bounds = (-1, 1)  # in each release, where the config leaves it out
        if options["action_range"] or not options or run.is_set(settings.ACTION_BOUNDS):
            bounds = run.fact(settings.ACTION_BOUNDS, options["action_range"], where, "-1,1")
        actions = Actions.within(width // 2, 1).rescaled(bounds)
        return heads.BetaHead(actions.log_scale), actions
    if kind == "squashedgaussian":
        middle, half = (model.tensors[f"distribution.range_{x}"].take().numpy() for x in ("offset", "scale"))
        actions = Actions.within(width // 2, 1).rescaled((middle - half, middle + half))
        logs = np.log(_std_range(run, model, (math.exp(-5), math.exp(2)))).tolist()
        return heads.SquashedHead(heads.log_std_between(*logs), actions.log_scale), actions
    if kind == "none":
        return heads.Head(), Actions.within(width).clipped(run.known(settings.ACTION_BOUNDS))
    limits = _std_range(run, model, (1e-6, 1e6))
    if kind == "gaussian":
        std = model.tensors.first(*_STDS)
        head = heads.GaussianHead(spread=layers.Vector(std), is_log="log" in std.name, std_range=limits)
    else:  # the last layer gives the mean and the std
        is_log = run.is_log_std(options["std_type"] or model.config["noise_std_type"])
        head, width = heads.GaussianHead(is_log=is_log, std_range=limits), width // 2
    return head, Actions.within(width).clipped(run.known(settings.ACTION_BOUNDS))


def _std_range(run: Run, model: _Model, default: tuple[float, float]) -> list[float]:
    """Find the limits of the std, which a config may set from 5.2, where each head became a module."""
    stated = model.config["distribution_cfg.std_range"]
    is_earlier = model.prefix or model.tensors.first("std", "log_std")
    found: ArrayLike
    if run.needs_std and not (is_earlier or run.config.origin):
        where = "It is `std_range` in the config of the distribution."
        found = run.fact(STD_RANGE, stated, where, as_typed(default))
    else:
        found = STD_RANGE.read(run.options.settings) or stated.get(settings.numbers, default)
    return np.maximum(found, 1e-6).tolist()
