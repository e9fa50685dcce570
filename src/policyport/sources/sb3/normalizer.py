"""What a model shows about the VecNormalize that it was trained under, and which file holds that one."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from policyport.frontends import trees
from policyport.sources.base import Options
from policyport.sources.sb3.agent import Agent
from policyport.sources.sb3.run_folder import is_named_for, normalizer_candidates
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.normalizer_files import load_vec_normalize, read_normalizer
from policyport.steps.observations import Normalize

_DRIFT = 0.25  # how far later statistics of the same run may move an observation, as a share of its size
_WHERE = "This model does not show whether its environment was a VecNormalize: see the training script."


def normalizer_evidence(agent: Agent, options: Options) -> Evidence:
    files = normalizer_candidates(agent.checkpoint) if agent.checkpoint else []
    own = []
    if options.normalizer is None and agent.record.was_normalized is not False:
        read = {path: read_normalizer(path, options.trust) for path in files}
        own = [path for path in files if _is_own(path, read[path], agent, len(files) == 1, options.trust)]
        files = [path for path, found in read.items() if not (found and _misfit(agent, found))]
    return Evidence(
        "VecNormalize",
        own_file=own[0] if len(own) == 1 else None,
        nearby_files=files,
        was_normalized=agent.record.was_normalized,
        is_live=agent.checkpoint is None,
        where=_WHERE,
        misfit=partial(_misfit, agent),
    )


def _is_own(path: Path, found: Normalize | None, agent: Agent, is_only: bool, trust: bool) -> bool:
    """Say whether the statistics in `path` are shown to be this checkpoint's. Being near is not enough."""
    assert agent.checkpoint is not None
    if is_only and is_named_for(path, agent.checkpoint):
        return True
    if (seen := agent.record.last_seen) is None:  # so nothing could tell against it
        return is_only and len(list(agent.checkpoint.parent.glob("*.zip"))) <= 1
    # Saved together, both hold the same last observation: the model as it saw it, and the wrapper raw.
    wrapper = load_vec_normalize(path, trust)
    if trees.arrays(wrapper.old_obs) and _holds(seen, wrapper.normalize_obs(wrapper.old_obs)):
        return True
    measured = None if found is None else _distance(found, agent)
    return measured is not None and measured[0] < 1e-5


def _holds(seen: Any, given: Any) -> bool:
    """Say whether `seen` has each number of `given`, which wrappers may have stacked or transposed."""
    ours, theirs = (np.hstack([x.ravel() for x in trees.arrays(tree).values()]) for tree in (seen, given))
    return bool(np.isin(theirs.astype(np.float32), ours.astype(np.float32)).all())


def _misfit(agent: Agent, found: Normalize) -> str:
    # Statistics of another kind may come from a wrapper beneath, of which a model shows nothing.
    if found.wrapper != "VecNormalize" and not agent.record.was_normalized:
        return ""
    if agent.record.was_normalized is False:
        return "the model shows that it was trained without VecNormalize"
    distance, size = _distance(found, agent) or (0.0, 0.0)
    return "it does not fit the last observation in the checkpoint" if distance > _DRIFT * size + 0.1 else ""


def _distance(found: Normalize, agent: Agent) -> tuple[float, float] | None:
    """Measure how far `found` takes the last raw observation from the one seen, and that one's size."""
    last_raw = agent.record.last_raw
    raw, seen = trees.arrays(last_raw), trees.arrays(agent.record.last_seen)
    paths = [at for at, x in found.statistics.items() if at in raw and raw[at].shape[1:] == x.mean.shape]
    if not paths or any(raw[at].shape != np.shape(seen.get(at, ())) for at in paths):
        return None
    normalized = trees.arrays(found.original(copy.deepcopy(last_raw)))
    wanted, got = (np.hstack([side[at].astype(float).ravel() for at in paths]) for side in (seen, normalized))
    return float(np.linalg.norm(wanted - got)), float(np.linalg.norm(wanted))
