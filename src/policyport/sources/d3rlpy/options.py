"""The keywords of `export` and the settings that this source takes."""

from dataclasses import dataclass
from pathlib import Path

from policyport.contract.settings import ACTION_BOUNDS, Setting, lengths, one_of, positive, text
from policyport.sources.base import Options

ALGORITHM = Setting("algorithm", "DiscreteCQL", text)
ACTIVATION = Setting("activation", "tanh", one_of("relu", "tanh", "gelu", "swish", "none"))
QUANTILES = Setting("quantiles", "32", lambda value: lengths(value)[0])
FLEXIBILITY = Setting("action_flexibility", "0.3", positive)
SCALER = Setting("observation_scaler", "pixel", one_of("pixel", "none"))
FOR_BARE_WEIGHTS = (ALGORITHM, ACTIVATION, QUANTILES, FLEXIBILITY, SCALER, ACTION_BOUNDS)


@dataclass(frozen=True)
class D3rlpyOptions(Options):
    weights: Path | None = None
    config: Path | None = None
