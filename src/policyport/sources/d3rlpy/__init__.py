"""d3rlpy: a live algorithm, the file from `save` or `save_model`, or a run's folder."""

import importlib
import io
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.environments.classes import kinds
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.d3rlpy import checkpoint
from policyport.sources.d3rlpy.options import FOR_BARE_WEIGHTS


class D3rlpy(Source):
    name = "a d3rlpy algorithm"
    takes = ("weights", "config")
    settings = FOR_BARE_WEIGHTS

    def match(self, thing: Any) -> bool:
        if isinstance(thing, Path):
            return checkpoint.is_checkpoint(thing)
        return not {"LearnableBase", "StatefulTransformerWrapper"}.isdisjoint(kinds(thing))

    def describe(self, path: Path) -> dict[str, str]:
        return checkpoint.describe(path)

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        _require_d3rlpy()
        from policyport.sources.d3rlpy.loading import load_agent
        from policyport.sources.d3rlpy.policy import describe_agent

        return describe_agent(load_agent(thing, options), options)


def _require_d3rlpy() -> None:
    """The extra holds only what d3rlpy imports, since d3rlpy itself would pin Gymnasium."""
    try:
        with redirect_stderr(io.StringIO()):  # Gym prints advice that is of no use to d3rlpy's users
            importlib.import_module("gym")
        importlib.import_module("d3rlpy")
    except (ImportError, ValueError) as error:  # the latter from its check of other packages' versions
        raise InputError(
            f"This needs d3rlpy, which cannot be imported ({error}). Install it, in your clone of "
            'policyport, with: pip install ".[d3rlpy]" && pip install --no-deps "d3rlpy>=2.8". '
            "Without --no-deps, pip would replace your Gymnasium with 1.0.0."
        ) from error
