"""The observation statistics that Tianshou's high-level API saves beside a policy."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from policyport.sources.pickles.allowed import revive
from policyport.sources.pickles.inert import read_inert
from policyport.sources.sniff import head


def saved_beside(checkpoint: Path) -> Path | None:
    path = checkpoint.with_name("env_obs_rms.pkl")
    return path if path.exists() else None


def holds_statistics(path: Path) -> bool:
    return b"tianshou.utils.statistics" in head(path, 64)


def read_statistics(path: Path) -> dict[str, Any]:
    """A pickled RunningMeanStd, as the fields of a normaliser file."""
    state = read_inert(path.read_bytes()).state
    fields = revive({name: state[name] for name in ("mean", "var", "eps", "clip_max")}, str(path))
    return fields | {"clip_max": fields["clip_max"] or None}
