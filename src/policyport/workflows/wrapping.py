"""`--wrappers all`: finding the wrapped environment, and reading its wrappers."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.findings import left_to_user
from policyport.environments import Environment
from policyport.environments.wrappers import first_member
from policyport.sources import registry
from policyport.sources.base import Options
from policyport.steps.normalizer_files import read_normalizer
from policyport.steps.wrappers import NORMALIZERS
from policyport.steps.wrapping.reading import read_stack, with_normalizer
from policyport.workflows.checking import opened

NO_WRAPPERS_KNOWN = left_to_user(
    "no-wrappers-known", "any wrappers, since no environment was given to show them"
)


def wants_all(wrappers: str | None) -> bool:
    if wrappers not in (None, "default", "all"):
        raise InputError(f"Unknown choice {wrappers!r} for --wrappers. Choose from: default, all.")
    return wrappers == "all"


def with_all_wrappers(thing: Any, options: Options, closing: ExitStack) -> tuple[Options, Environment | None]:
    """Give the options for the source `thing`, and the bare environment in which to play the export."""
    given, may_play = options.env, True
    env = given
    if given is None or not (given.layers.left_out or given.layers.built_in):
        source, inner = registry.source_for(thing), given and given.layers.inner
        single = inner and (first_member(inner) or inner)
        if source and (found := source.environment(thing, single, options.trust)):
            env, may_play = closing.enter_context(opened(found[0])), found[1]
    if env is None:
        return options, None
    stack = read_stack(env, may_play)
    options = replace(options, env=env if may_play else env.unplayed(), wrappers=stack, trace=None)
    if stack.built_in and options.request.train:
        raise InputError("--train does not go through the wrappers of --wrappers all. Leave one out.")
    return options, stack.bare if may_play else given


def with_chosen_normalizer(options: Options) -> Options:
    """--normalizer stands for the outermost normaliser, which may be one of the stack."""
    chosen, stack, env = options.normalizer, options.wrappers, options.env
    if not (stack and env and stack.normalizers):
        return options
    if any(type(x).__name__ in NORMALIZERS for x in env.layers.built_in):
        return options
    if chosen is False:
        return replace(options, wrappers=with_normalizer(stack, None))
    # A VecNormalize's pickle belongs above the wrappers of a single environment.
    if isinstance(chosen, Path) and (chosen.suffix != ".pkl" or "NormalizeObservation" not in stack.built_in):
        statistics = read_normalizer(chosen, options.trust)
        return replace(options, normalizer=None, wrappers=with_normalizer(stack, statistics))
    return options
