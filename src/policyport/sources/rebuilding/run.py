"""A training run: its checkpoint, its config, and where each fact about its policy comes from."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.reference import InputStatistics
from policyport.contract.settings import (
    ACTION_BOUNDS,
    ACTION_BRANCHES,
    OBSERVATION_GROUPS,
    STD_TYPE,
    Setting,
    class_name,
)
from policyport.contract.spaces import Box, MultiDiscrete, Space
from policyport.sources.base import WeightsOptions
from policyport.sources.rebuilding.actions import Bounds
from policyport.sources.rebuilding.config import Config

T = TypeVar("T")
AS_LIVE_OBJECT = (
    "If a fork or a class of your own saved it, export that as a live object: load the checkpoint in a "
    "function that returns the runner, agent or player, and run policyport export file.py:function."
)


@dataclass(frozen=True)
class RunOptions(WeightsOptions):
    config: Path | None = None


@dataclass(frozen=True)
class Run:
    framework: str
    checkpoint: Path
    config: Config
    options: RunOptions
    notes: list[str] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # by the fact that is in doubt

    @property
    def folder(self) -> Path:
        return run_folder(self.checkpoint)

    def wants(self, output: str) -> bool:
        return output in self.options.request.wanted

    def is_set(self, setting: Setting[Any]) -> bool:
        return setting.name in self.options.settings

    def with_settings(self, **more: Any) -> Run:
        return replace(self, options=replace(self.options, settings={**self.options.settings, **more}))

    def known(self, setting: Setting[T], stated: Config | None = None) -> T | None:
        """Take a fact from --set, or else from the place `stated` in the config."""
        if (given := setting.read(self.options.settings)) is None:
            return stated.get(setting.parse, None) if stated else None
        with suppress(InputError):  # --set is also the way past a value that cannot be read
            if stated and repr(stated.get(setting.parse, None)) != repr(given):
                self.warnings[setting.name] = f"--set {setting.name} overrides {stated}, which differs."
        return given

    def fact(self, setting: Setting[T], stated: Config | None = None, default: Any = None) -> T:
        """As `known`, or else the framework's `default` with a warning. Without one, refuse."""
        if (value := self.known(setting, stated)) is not None:
            return value
        if default is None:
            raise self.lacks(setting)
        self.warnings[setting.name] = (
            f"The files do not say the {setting.name}, so the usual one is taken: {default}. "
            f"With another, the export is wrong. Confirm or correct it with --set {setting.name}={default}."
        )
        return setting.parse(default)

    def leave_unused(self, setting: Setting[Any], why: str) -> None:
        if self.is_set(setting):
            self.warnings[setting.name] = (
                f"--set {setting.name} is not used: {why}, so neither does the export."
            )

    def lacks(self, setting: Setting[Any]) -> InputError:
        also = "" if self.config.origin else " No config was found either: --config FILE names one."
        return InputError(
            f"The files of {self.checkpoint} do not say the {setting.name}, and no default is safe. "
            f"Give it like {setting}.{also}"
        )

    def choose(self, setting: Setting[str], choices: Sequence[str]) -> str:
        """Take the only one of `choices`, or the one that --set names."""
        if (choice := self.known(setting) or (choices[0] if len(choices) == 1 else None)) not in choices:
            raise InputError(
                f"{self.checkpoint} holds {', '.join(choices)}. Choose one with --set {setting.name}=NAME."
            )
        return str(choice)

    def branches(self, size: int) -> tuple[int, ...]:
        """Find how many of `size` joined logits belong to each part of the action."""
        space = self.options.env.action_space if self.options.env else None
        in_env = tuple(space.nvec.ravel().tolist()) if isinstance(space, MultiDiscrete) else None
        if sum(found := self.known(ACTION_BRANCHES) or in_env or self.fact(ACTION_BRANCHES)) != size:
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
        critic = " Its critic may observe more than its actor: leave out --outputs value." * self.wants(
            "value"
        )
        return as_input_error(
            f"The sizes in {self.checkpoint} disagree, for an observation of {spaces.describe(space)}",
            f"Check the config, or give the observation with --obs-shape or {OBSERVATION_GROUPS}.{critic} "
            + AS_LIVE_OBJECT,
        )

    def need_critic(self, is_usable: object) -> None:
        if not is_usable:
            raise InputError(
                f"{self.checkpoint} has no critic of state values that observes just what the actor does, so "
                "there is no value to give. Leave out --outputs value, or --train ppo."
            )

    def is_log_std(self, stated: Config) -> bool:
        """Whether a std that depends on the state is given as its log. That matters only for some exports."""
        request = self.options.request
        matters = request.sample or request.train == "ppo" or self.wants("log_prob")
        return matters and self.fact(STD_TYPE, stated, "scalar") == "log"

    def need_config(self, what: str) -> None:
        if not self.config.origin:
            raise InputError(
                f"{self.checkpoint} has {what}, which only the run's config describes, and none was found. "
                "Pass it with --config FILE."
            )

    def expect(self, stated: Config | None, parse: Callable[[Any], T], found: T) -> None:
        """Refuse a config that says something else at `stated` than the weights show."""
        if stated and (value := stated.get(parse, found)) != found:
            raise self.mismatch(f"{'.'.join(stated.path)} is {value}, but the weights show {found}")

    def mismatch(self, how: str) -> InputError:
        return InputError(
            f"The config {self.config.origin} does not fit {self.checkpoint.name}, and may be another run's: "
            f"{how}. Pass this run's with --config FILE."
        )

    def doubt_class(self, stated: Config, stock: Collection[str]) -> None:
        """Warn where the config names a class of the user's own, whose code the files do not hold."""
        if stated and (name := stated.get(class_name, "")) not in stock:
            self.warnings["class"] = (
                f"{stated} is {name}, which is not {self.framework}'s own. Its weights are read as if it "
                "were. If it computes anything else, export it as a live object, or check it with --trace."
            )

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
            raise InputError(
                f"The policy observes the groups {', '.join(map(str, order))}, and the shape of "
                f"{', '.join(missing)} is not known. Give each like {OBSERVATION_GROUPS}."
            )
        groups = {name: given.spaces[name] for name in order}
        return groups[order[0]] if is_set and len(order) == 1 else spaces.Dict(groups)

    def bounds(self, size: int, stated: Bounds | None = None, default: str | None = None) -> Bounds:
        """Find the action's bounds: in --set, else as `stated`, else in --env, else by `default`."""
        space = self.options.env.action_space if self.options.env else None
        in_env = (space.low, space.high) if isinstance(space, Box) and space.shape == (size,) else None
        if (given := self.known(ACTION_BOUNDS)) and stated and not all(map(np.allclose, given, stated)):
            self.warnings[ACTION_BOUNDS.name] = f"--set action_bounds overrides the config's, {stated}."
        return given or stated or in_env or self.fact(ACTION_BOUNDS, None, default)


def run_folder(checkpoint: Path) -> Path:
    folder = Path(os.path.normpath(checkpoint.absolute())).parent
    return folder.parent if folder.name in ("checkpoints", "nn") else folder


def in_key_order(space: Space) -> Space:
    return spaces.Dict(dict(sorted(space.spaces.items()))) if isinstance(space, spaces.Dict) else space
