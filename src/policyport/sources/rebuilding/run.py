"""A training run: its checkpoint, its config, and where each fact about its policy comes from."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.facts import Facts, as_typed
from policyport.contract.findings import Finding, note
from policyport.contract.reference import InputStatistics
from policyport.contract.settings import (
    ACTION_BOUNDS,
    ACTION_BRANCHES,
    ACTIVATION,
    OBSERVATION_GROUPS,
    STD_TYPE,
    STOCK_CLASS,
    Setting,
    bounds,
    class_name,
)
from policyport.contract.spaces import Box, MultiDiscrete, Space
from policyport.sources.base import Options
from policyport.sources.rebuilding.actions import Bounds
from policyport.sources.rebuilding.config import Config

T = TypeVar("T")
AS_LIVE_OBJECT = (
    "If a fork or a class of your own saved it, export that as a live object: load the checkpoint in a "
    "function that returns the runner, agent or player, and run policyport export file.py:function."
)
# What the frameworks offer, for evidence to choose from. No two are equal on ordinary inputs.
COMMON_ACTIVATIONS = (
    "elu",
    "relu",
    "tanh",
    "swish",
    "selu",
    "gelu",
    "leaky_relu",
    "mish",
    "sigmoid",
    "softplus",
    "softsign",
    "identity",
)
NO_CLIP = "-inf,inf"
COMMON_BOUNDS = ("-1,1", "-2,2", "-3,3", "-0.5,0.5", "-0.4,0.4", "0,1")
RELEASE = Setting("release", "1.4.3", lambda value: _release(str(value)), "the release that trained it")
LOG_STD_BOUNDS = Setting("log_std_bounds", "-5,2", bounds, "the limits within which the log std is kept")


class NotRebuildable(InputError):
    """The files do not describe the whole policy, whatever the facts that are still open."""


@dataclass(frozen=True)
class Run:
    framework: str
    checkpoint: Path
    config: Config
    options: Options
    findings: list[Finding] = field(default_factory=list)

    def wants(self, output: str) -> bool:
        return output in self.options.request.wanted

    def is_set(self, setting: Setting[Any]) -> bool:
        return setting.name in self.options.settings

    @property
    def facts(self) -> Facts:
        return self.options.facts

    def assuming(self, facts: Facts) -> Run:
        """Return a copy of the run with other facts, and with findings of its own."""
        return replace(self, options=replace(self.options, facts=facts), findings=[])

    def known(self, setting: Setting[T], stated: Config | None = None) -> T | None:
        """Take a fact from --set, or else from the place `stated` in the config."""
        if (given := setting.read(self.options.settings)) is None:
            if not stated:
                return None
            self.facts.found(setting, value := stated.get(setting.parse, None), Path(stated.origin).name)
            return value
        with suppress(InputError):  # --set is also the way past a value that cannot be read
            if stated and repr(stated.get(setting.parse, None)) != repr(given):
                self._note_override(setting, stated.value())
        return given

    def _note_override(self, setting: Setting[Any], stated: Any) -> None:
        text = f"--set {setting.name} overrides the config, which says {as_typed(stated)}."
        self.findings.append(note("config-overridden", text))

    def fact(
        self,
        setting: Setting[T],
        stated: Config | None,
        where: str,
        usual: Any = None,
        possible: Sequence[Any] = (),
    ) -> T:
        """Take a fact as `known` does, or else ask. `where` says where the user finds the value."""
        if (value := self.known(setting, stated)) is not None:
            return value
        if stated is not None and not self.config.origin:
            where += " No config was found: --config FILE names one."
        return self.facts.settle(setting, where, usual, possible)

    def activations(
        self, stated: Config | None, where: str, usual: str | None, has_hidden: bool = True
    ) -> tuple[str, ...]:
        """Name the activation of the hidden layers, if there are any: one for all, or one for each."""
        if not has_hidden:
            return ("identity",)
        return self.named_activations(self.fact(ACTIVATION, stated, where, usual, COMMON_ACTIVATIONS), stated)

    def named_activations(self, names: tuple[str, ...], stated: Config | None) -> tuple[str, ...]:
        """Refuse an empty name among `names`, which come from --set or else from the place `stated`."""
        if "" in names:
            place = "--set activation" if self.is_set(ACTIVATION) else stated
            raise InputError(f"{place} has an empty name. Write `identity` for a layer with no activation.")
        return names

    def leave_unused(self, setting: Setting[Any], why: str) -> None:
        if self.is_set(setting):
            text = f"--set {setting.name} is not used: {why}, so neither does the export."
            self.findings.append(note("setting-not-used", text))

    def branches(self, size: int) -> tuple[int, ...]:
        """Find how many of `size` joined logits belong to each part of the action."""
        space = self.options.env.action_space if self.options.env else None
        in_env = tuple(space.nvec.ravel().tolist()) if isinstance(space, MultiDiscrete) else None
        found = self.known(ACTION_BRANCHES) or in_env
        where = "It is the `nvec` of the environment's MultiDiscrete space: --env shows it too."
        if sum(found := found or self.fact(ACTION_BRANCHES, None, where)) != size:
            raise InputError(f"action_branches add up to {sum(found)}, but the policy has {size} logits.")
        return found

    def observation(self, width: int | None, statistics: InputStatistics | None) -> Space:
        """Take the observation from the first layer's `width`, else the user, else the normaliser."""
        if not width and (given := self.given_observation()):
            return in_key_order(given)
        if size := width or (statistics.mean.size if statistics else None):
            return spaces.box((size,))
        raise InputError(
            f"The files do not say what this policy observes. Pass --obs-shape, or {OBSERVATION_GROUPS}."
        )

    def checking_sizes(self, space: Space) -> AbstractContextManager[None]:
        """Report a failure of the rebuilt layers on an observation of `space`."""
        problem = f"The sizes in {self.checkpoint} disagree, for an observation of {spaces.describe(space)}"
        fix = f"Check the config, or give the observation with --obs-shape or {OBSERVATION_GROUPS}."
        if self.wants("value"):
            fix += " Its critic may observe more than its actor: leave out --outputs value."
        return as_input_error(problem, f"{fix} {AS_LIVE_OBJECT}")

    def need_critic(self, is_usable: object) -> None:
        if not is_usable:
            raise InputError(
                f"{self.checkpoint} has no critic of state values that observes just what the actor does, so "
                "there is no value to give. Leave out --outputs value, or --train ppo."
            )

    @property
    def needs_std(self) -> bool:
        """Return whether the spread of a distribution matters to this export."""
        request = self.options.request
        return request.sample or request.train == "ppo" or self.wants("log_prob")

    def is_log_std(self, stated: Config) -> bool:
        """Return whether a std that depends on the state is given as its log."""
        where = f"It is `{stated.path[-1]}` in the training's config."
        return self.needs_std and self.fact(STD_TYPE, stated, where, "scalar", ("scalar", "log")) == "log"

    def is_from_release(self, first: str, why: str, usual: str, earlier: str) -> bool:
        """Settle whether the run's release is `first` or a later one, where that changes the export."""
        where = f"{why} See `pip show {self.framework}` where it trained."
        given, wanted = _numbers(self.facts.settle(RELEASE, where, usual, (earlier, first))), _numbers(first)
        if given != wanted and given == wanted[: len(given)]:
            raise InputError(f"{why} Give the whole number of the release, like --set release={usual}.")
        return given >= wanted

    def log_std_bounds(self, stated: Config, where: str, usual: str) -> tuple[float, float]:
        """Find the limits of the log std. Where no draw or log-probability is wanted, any will do."""
        low, high = self.fact(LOG_STD_BOUNDS, stated, where, usual) if self.needs_std else bounds(usual)
        return low.item(), high.item()

    def need_config(self, what: str) -> None:
        if not self.config.origin:
            raise InputError(
                f"{self.checkpoint} has {what}, which only the run's config describes, and none was found. "
                "Pass it with --config FILE."
            )

    def expect(self, stated: Config | None, parse: Callable[[Any], T], found: T) -> None:
        """Refuse a config that says something else at `stated` than the weights show."""
        if stated and (value := stated.get(parse, found)) != found:
            raise self.mismatch(
                f"{'.'.join(stated.path)}{stated.line} is {value}, but the weights show {found}"
            )

    def mismatch(self, how: str) -> InputError:
        return InputError(
            f"The config {self.config.origin} does not fit {self.checkpoint.name}, and may be another run's: "
            f"{how}. Pass this run's with --config FILE."
        )

    def require_stock_class(self, stated: Config, stock: Collection[str]) -> None:
        """Ask where the config names a class of the user's own, whose code the files do not hold."""
        if not stated or (name := stated.get(class_name, "")) in stock:
            return
        where = (
            f"The config names {name}, which is not {self.framework}'s own, and the files do not hold its "
            "code. Say true if it changes only training. Else export it as a live object."
        )
        if not self.facts.settle(STOCK_CLASS, where, possible=["true"]):
            raise NotRebuildable(f"What {name} computes is not in the files. {AS_LIVE_OBJECT}")

    def given_observation(self) -> Space | None:
        """Find what the user says that the policy observes."""
        if groups := OBSERVATION_GROUPS.read(self.options.settings):
            return spaces.Dict({name: spaces.box(shape) for name, shape in groups.items()})
        if self.options.obs_shape:
            return spaces.box(self.options.obs_shape)
        return self.options.env.observation_space if self.options.env else None

    def observation_groups(self, names: Sequence[str], width: int | None) -> Space:
        """Give each of the groups `names` its shape. One group is a plain array, of `width` unless given."""
        given, is_set = self.given_observation(), self.is_set(OBSERVATION_GROUPS)
        if not isinstance(given, spaces.Dict):
            if len(names) <= 1 and (plain := spaces.box((width,)) if width else given):
                return plain
            given = spaces.Dict({})
        order: Sequence[str | int] = names or (list(given.spaces) if is_set else ["policy"])
        if missing := [str(name) for name in order if name not in given.spaces]:
            where = (
                f"The policy observes the groups {', '.join(map(str, order))}, and the shape of "
                f"{', '.join(missing)} is not known. Give each like {OBSERVATION_GROUPS}."
            )
            self.facts.settle(OBSERVATION_GROUPS, where)  # which asks, unless the user gave other groups
            raise InputError(where)
        groups = {name: given.spaces[name] for name in order}
        return groups[order[0]] if is_set and len(order) == 1 else spaces.Dict(groups)

    def bounds(
        self, size: int, use: str, usual: str | None, stated: Bounds | None = None, *, rescales: bool = False
    ) -> Bounds:
        """Find the action's bounds: in --set, else as `stated` in the config, else in --env, else ask.

        `use` says what the framework does with them. A recording shows bounds that it `rescales` to, but not
        a clip, which it may never have reached.
        """
        space = self.options.env.action_space if self.options.env else None
        if given := self.known(ACTION_BOUNDS):
            if stated and not all(map(np.allclose, given, stated)):
                self._note_override(ACTION_BOUNDS, stated)
            return given
        if stated:
            self.facts.found(ACTION_BOUNDS, stated, Path(self.config.origin).name)
            return stated
        if isinstance(space, Box) and space.shape == (size,):
            self.facts.found(ACTION_BOUNDS, (space.low, space.high), "the environment")
            return space.low, space.high
        where = f"{use} They are those of the environment's action space: --env shows them too."
        return self.facts.settle(ACTION_BOUNDS, where, usual, COMMON_BOUNDS if rescales else ())


def run_folder(checkpoint: Path) -> Path:
    folder = Path(os.path.normpath(checkpoint.absolute())).parent
    return folder.parent if folder.name in ("checkpoints", "nn") else folder


def in_key_order(space: Space) -> Space:
    return spaces.Dict(dict(sorted(space.spaces.items()))) if isinstance(space, spaces.Dict) else space


def _release(text: str) -> str:
    """Keep the numbers of a release, as 1.6.1 of v1.6.1+git."""
    if not (found := re.match(r"v?(\d+(\.\d+)*)", text.strip())):
        raise ValueError("it does not start with a number")
    return found[1]


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))
