"""Opening the environment that a user passed, and holding it against that of the policy's training."""

import logging
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import not_checked
from policyport.contract.manifest import LeftWrapper, Manifest
from policyport.contract.walks import DEFAULT_COMMAND, DEFAULT_SECONDS, Disturbances
from policyport.environments import Environment, EnvironmentSpec, open_environment
from policyport.environments.environment import Rekeyed
from policyport.environments.lerobot import places_of
from policyport.environments.torchrl import is_torchrl
from policyport.environments.unwrapping import without
from policyport.environments.wrappers import UNSEEN_WORKERS, all_wrappers, first_member, wrapped
from policyport.extras import require
from policyport.files.reading import as_path
from policyport.frontends import trees
from policyport.sources.base import TrainedIn
from policyport.sources.user_code import load_object, names_code
from policyport.steps.base import Originals
from policyport.steps.observations import Normalize
from policyport.steps.wrappers.agreement import repeats_of
from policyport.steps.wrappers.reading import (
    FoundWrapper,
    Wrappers,
    find_wrappers,
    lacking,
    paired,
    read_wrappers,
)
from policyport.steps.wrappers.stepping import LEAVE
from policyport.steps.wrappers.table import NORMALIZERS, is_in_table, preprocessing_wrappers, step_from_table

_log = logging.getLogger(__name__)


@contextmanager
def opened(
    env: Any,
    manifest: Manifest | None = None,
    *,
    command: Sequence[float] = DEFAULT_COMMAND,
    seconds: float = DEFAULT_SECONDS,
    disturbances: Disturbances | None = None,
    renders: bool = False,
) -> Iterator[Any]:
    """Open what a user passed as `env`, to give an Environment. None stays None.

    It lacks the wrappers that the policy of `manifest` has built in. A MuJoCo scene is driven by that
    policy's controller, which follows `command` for `seconds`.
    """
    if env is None or isinstance(env, Environment):
        yield _for_policy(env, manifest) if env and manifest else env
        return
    _log.info("Making the environment")
    name = env if isinstance(env, str) else ""
    if is_scene(env):
        if manifest is None or (controller := manifest.controller) is None:
            raise InputError(
                f"{env} is a MuJoCo scene, which needs a robot's controller. Export with --controller."
            )
        require("mujoco", "mujoco")
        from policyport.robots.scene import Scene

        path = as_path(env)
        name, env = (
            path.name,
            partial(Scene, path, controller, command, seconds, disturbances or Disturbances()),
        )
    elif names_code(name):
        # The name goes into the bundle's report, so it must not hold this machine's folders.
        location, _, factory = name.rpartition(":")
        name, env = f"{Path(location).name}:{factory}", partial(load_object, name)
    with open_environment(env, name, renders) as made:
        yield _for_policy(made, manifest) if manifest else made


def _for_policy(env: Environment, manifest: Manifest) -> Environment:
    env, taken = as_exported_for(env, manifest.wrappers, manifest.wrappers_left), manifest.observation_space
    places = places_of(taken.spaces, env.spec.observation_space) if isinstance(taken, spaces.Dict) else {}
    return Rekeyed(env, places) if places else env


def is_scene(env: Any) -> bool:
    return isinstance(env, (str, os.PathLike)) and Path(env).suffix.lower() in (".xml", ".mjcf", ".mjb")


class LacksWrappers(InputError):
    """An environment lacks a wrapper that the export leaves to its caller."""


def as_exported_for(
    env: Environment, built_in: Collection[str] = (), left: Sequence[LeftWrapper] = ()
) -> Environment:
    """Give `env` as an export meets it: without the wrappers that are built in, and with those `left`.

    Raises:
        LacksWrappers: It lacks one of those, whose work is more than to repeat an action.
    """
    preprocessing = preprocessing_wrappers(env.wrapped)
    beneath = wrapped(preprocessing[-1]) if preprocessing else env.wrapped
    wrappers = find_wrappers(beneath) if left else []
    names, found = [x.name for x in left], [x.name for x in wrappers]
    # One that is built in no longer repeats, and one of another name may be repeating already.
    missing = [x for x in left if x.name not in found or (x.repeats > 1 and x.name in built_in)]
    has_others = bool({*found} - {*built_in, *names})
    if lacked := [x for x in missing if x.repeats == 1 or (has_others and x.name not in found)]:
        described = (f"{x.name}, a frame skip of {x.repeats}" if x.repeats > 1 else x.name for x in lacked)
        raise LacksWrappers(
            f"The export leaves {', '.join(described)} to you, which {env.name} lacks, so its return there "
            "would mean nothing. Pass the environment with the wrappers of training, as --env "
            "file.py:factory."
        )
    for name in {x.name for x in left if x.repeats > 1 and x not in missing}:
        wanted = math.prod(x.repeats for x in left if x.name == name)
        if (repeats := repeats_of([x.wrapper for x in wrappers if x.name == name])) not in (wanted, None):
            raise LacksWrappers(
                f"The export leaves a frame skip of {wanted} to you, but in {env.name} {name} makes one of "
                f"{repeats}. Pass the environment as in training, or without that wrapper."
            )
    if not built_in:
        return Environment(beneath, env.name, repeating=missing)
    return Environment(without(beneath, built_in, names), env.name, all_wrappers(beneath), missing)


def wants_left(wrappers: str | None) -> bool:
    if wrappers not in (None, "all", "leave"):
        raise InputError(f"Unknown choice {wrappers!r} for --wrappers. Choose from: all, leave.")
    return wrappers == "leave"


@dataclass(frozen=True)
class ResolvedEnvironment:
    spec: EnvironmentSpec | None = None  # what the policy's source is told
    wrappers: Wrappers = field(default_factory=Wrappers)
    playable: Any = None  # for `opened`, once there is a manifest


def resolve_environment(
    env: Any, trained_in: TrainedIn, leave: bool, has_controller: bool, facts: Facts, closing: ExitStack
) -> ResolvedEnvironment:
    """Open `env`, and read the wrappers of training, which it or the policy may show."""
    if is_scene(env):  # which only the finished controller can drive
        return ResolvedEnvironment(playable=env)
    given = closing.enter_context(opened(env))
    ours, remade = find_wrappers(given.wrapped) if given else [], None
    if trained_in.wrap and not leave and ours:
        with suppress(InputError):  # the run's environment cannot be made here, so only names are compared
            classes = {x.name: type(x.wrapper) for x in ours if x.wrapper is not None}
            remade = closing.enter_context(opened(partial(trained_in.wrap, None, classes)))
    elif trained_in.wrap and not leave and (given or trained_in.wrappers):
        single = given and (first_member(given.wrapped) or given.wrapped)
        given = closing.enter_context(opened(partial(trained_in.wrap, single, {})))
    own = closing.enter_context(opened(trained_in.env))
    described, found = _merged(given, own, trained_in.wrappers, leave, remade)
    if has_controller:  # between the environment and what a source could plan with
        found = [replace(entry, is_preprocessing=False) for entry in found]
    wrappers, playable = read_wrappers(found, leave, facts), given
    try:
        bare = given and as_exported_for(given, wrappers.built_in, wrappers.left)
    except LacksWrappers as error:
        wrappers.findings.append(not_checked("environment-lacks-wrappers", f"Episodes: {error}"))
        bare = playable = None
    if described is None or has_controller:
        return ResolvedEnvironment(None, wrappers, playable)
    live = described.wrapped if is_torchrl(described.wrapped) else None
    spec = replace(as_exported_for(described).spec, is_given=described is given, torchrl=live)
    return ResolvedEnvironment(_with_first_step(spec, bare, wrappers) if bare else spec, wrappers, playable)


def _merged(
    given: Environment | None,
    own: Environment | None,
    named: Sequence[str],
    leave: bool,
    remade: Environment | None,
) -> tuple[Environment | None, list[FoundWrapper]]:
    """Join the wrappers of the user's environment with those of training. Returns whose spaces count, too.

    Training's is the model's `own`, or else a config has `named` its wrappers, and it may be `remade`.
    """
    ours = find_wrappers(given.wrapped) if given else []
    theirs = find_wrappers(own.wrapped, may_play=False) if own else list(map(FoundWrapper, named))
    if given is None and any(entry.name == UNSEEN_WORKERS for entry in theirs):
        raise InputError(
            "The model's environment ran in other processes, which are closed or busy, so its wrappers "
            "cannot be seen. Pass one with the same wrappers as env=."
        )
    theirs = [entry for entry in theirs if entry.name != UNSEEN_WORKERS]
    ours = ours if leave else paired(ours, find_wrappers(remade.wrapped) if remade else theirs)
    if not (missing := lacking(theirs, ours)):
        return given or own, [_better(entry, theirs) for entry in (ours if given else theirs)]
    if not (leave and not own) and (lacking(ours, theirs) or not own):
        raise InputError(
            f"The policy was trained under {', '.join(missing)}, which the environment lacks. Pass it with "
            f"all the wrappers of the training, or with none. {LEAVE}"
        )
    if not own:
        return None, [*theirs, *(entry for entry in ours if entry.is_preprocessing)]
    lacks_only_preprocessing = not lacking([x for x in theirs if not x.is_preprocessing], ours)
    return given if given and lacks_only_preprocessing else own, [_better(entry, ours) for entry in theirs]


def _better(entry: FoundWrapper, others: Sequence[FoundWrapper]) -> FoundWrapper:
    """Choose between two copies of a wrapper: the user's, but of a normaliser the one that has learned."""
    copies = [x for x in others if x.name == entry.name and x.wrapper is not None]
    if len(copies) != 1:
        return entry

    def rank(copy: FoundWrapper) -> tuple[bool, bool]:
        if copy.name in NORMALIZERS and is_in_table(copy.wrapper):
            step = step_from_table(copy.wrapper)
            return not (isinstance(step, Normalize) and step.is_blank), not copy.may_play
        return copy.wrapper is not None, copy.may_play

    twin = entry.twin or copies[0].twin
    return replace(max(entry, copies[0], key=rank), is_preprocessing=entry.is_preprocessing, twin=twin)


def _with_first_step(spec: EnvironmentSpec, bare: Environment, wrappers: Wrappers) -> EnvironmentSpec:
    """Start an episode, for an observation that a network can take. Any fault in that is reported later."""
    with suppress(Exception):
        first, space = bare.reset(0), bare.spec.observation_space
        rows = spaces.nest(space, {at: np.array([x]) for at, x in spaces.flatten(space, first).items()})
        seen = trees.map_arrays(lambda x: x[0], Originals(wrappers.steps).observe(rows))
        spec = replace(spec, first_observation=seen, first_info=tuple(bare.info))
    return spec
