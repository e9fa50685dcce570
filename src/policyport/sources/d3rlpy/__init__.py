"""d3rlpy: a live algorithm, the file from `save` or `save_model`, or a run's folder."""

import importlib
import io
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.settings import ACTION_BOUNDS, Setting, lengths, one_of, positive, text
from policyport.environments.classes import kinds
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.d3rlpy import checkpoint


def _count(value: Any) -> int:
    return lengths(value)[0]


ACTIVATIONS = ("relu", "tanh", "gelu", "swish", "none")
ALGORITHM = Setting("algorithm", "DiscreteCQL", text, "the algorithm that saved the weights")
ACTIVATION = Setting(
    "activation", "tanh", one_of(*ACTIVATIONS), "the function after every layer of the encoders"
)
QUANTILES = Setting("quantiles", "32", _count, "the critic's quantiles of each action, or 1 for none")
ACTION_SAMPLES = Setting("n_action_samples", "100", _count, "how many draws it picks from")
FLEXIBILITY = Setting("action_flexibility", "0.3", positive, "how far the action may leave the imitator's")
SCALER = Setting("observation_scaler", "pixel", one_of("pixel", "none"), "whether pixels are divided by 255")
FOR_BARE_WEIGHTS = (ALGORITHM, ACTIVATION, QUANTILES, ACTION_SAMPLES, FLEXIBILITY, SCALER, ACTION_BOUNDS)


class D3rlpy(Source):
    name = "a d3rlpy algorithm"
    takes = ("weights", "config")
    settings = FOR_BARE_WEIGHTS

    def match(self, thing: Any) -> bool:
        if isinstance(thing, Path):
            return checkpoint.is_checkpoint(thing)
        return bool(kinds(thing) & {"LearnableBase", "StatefulTransformerWrapper"})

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
