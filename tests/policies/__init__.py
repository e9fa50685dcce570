"""The one table of policies that every target must pass. Each module here adds its rows with `@policy`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Subject:
    source: Any
    options: dict = field(default_factory=dict)  # for policyport.export
    # Plays one episode with the framework alone: from each step's keywords for Policy.act to the actions.
    episode: Callable[[list[dict]], list] | None = None
    reset: dict = field(default_factory=dict)  # for Policy.reset


POLICIES: dict[str, Callable[..., Subject]] = {}


def policy(name):
    """Registers a function that takes a scratch folder and builds a Subject."""

    def register(build):
        assert name not in POLICIES
        POLICIES[name] = build
        return build

    return register


def all_policies():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return POLICIES
