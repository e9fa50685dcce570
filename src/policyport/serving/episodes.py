"""The state of the episodes that clients name with Triton's sequence parameters."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException

from policyport.contract.errors import InputError
from policyport.contract.limits import IDLE_SECONDS, MAX_EPISODES
from policyport.contract.signature import Role
from policyport.contract.trace import Arrays
from policyport.serving.model import Model, brief

MAX_ID_LENGTH = 128


@dataclass(frozen=True)
class SequenceStep:
    """Says which episode a request belongs to, and whether it starts or ends that."""

    id: int | str
    starts: bool
    ends: bool

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> "SequenceStep":
        name = parameters["sequence_id"]
        is_number = type(name) is int and 0 < name < 2**64
        if not is_number and not (isinstance(name, str) and len(name) <= MAX_ID_LENGTH):
            raise InputError(
                f"sequence_id must be an unsigned 64-bit number, or text of up to {MAX_ID_LENGTH} "
                f"characters, but is {brief(name)}."
            )
        flags = {key: parameters.get(key, False) for key in ("sequence_start", "sequence_end")}
        for key, flag in flags.items():
            if not isinstance(flag, bool):
                raise InputError(f"{key} must be true or false, but is {brief(flag)}.")
        return cls(name, *flags.values())


@dataclass
class _Episode:
    model: Model  # that it began on, and stays on through a reload: its state means nothing to another
    state: Arrays = field(default_factory=dict)  # empty until the first step is taken
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_used: float = field(default_factory=time.monotonic)

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self.last_used > IDLE_SECONDS


class Episodes:
    """Keeps each episode's state, safely across threads. A refused step leaves its episode as it was."""

    def __init__(self) -> None:
        self._by_model: dict[str, dict[int | str, _Episode]] = defaultdict(dict)
        self._lock = threading.Lock()

    def act(self, model: Model, step: SequenceStep, inputs: Arrays) -> Arrays:
        """Take one step from the episode's state, and keep the next state."""
        _check_inputs(model, inputs)
        episode = _Episode(model) if step.starts else self._find(model, step)
        with episode.lock:
            outputs = episode.model.act(inputs | episode.state)
            episode.state = {old.name: outputs[new.name] for old, new in model.signature.state_pairs}
            episode.last_used = time.monotonic()
        with self._lock:
            if step.ends:
                self._by_model[model.name].pop(step.id, None)
            elif step.starts:
                self._add(model, step, episode)
        return outputs

    def _find(self, model: Model, step: SequenceStep) -> _Episode:
        with self._lock:
            episode = self._by_model[model.name].get(step.id)
        if episode is None or episode.is_abandoned:
            raise InputError(
                f"The sequence {brief(step.id)} was not started, has ended, or was idle for more than "
                f"{IDLE_SECONDS} seconds. Set sequence_start at the first step of an episode."
            )
        if episode.model.signature != model.signature:
            raise InputError(
                f"{model.name} was replaced by a policy with other tensors since the sequence "
                f"{brief(step.id)} began. Set sequence_start to begin again."
            )
        return episode

    def _add(self, model: Model, step: SequenceStep, episode: _Episode) -> None:
        episodes = self._by_model[model.name]
        for name in [name for name, other in episodes.items() if other.is_abandoned]:
            del episodes[name]
        if step.id not in episodes and len(episodes) >= MAX_EPISODES:
            detail = (
                f"{model.name} has its limit of {MAX_EPISODES:,} sequences under way. "
                "Set sequence_end at the last step of each, or try again."
            )
            raise HTTPException(503, detail, {"Retry-After": "1"})
        episodes[step.id] = episode


def _check_inputs(model: Model, inputs: Arrays) -> None:
    for name, array in inputs.items():
        if model.inputs[name].role is Role.STATE:
            raise InputError(f"With a sequence_id the server keeps {name}. Leave out one of the two.")
        if len(array) > 1:
            raise InputError(
                f"{name} has {len(array)} rows, but a request with a sequence_id takes one. "
                "Give each episode its own request and sequence_id."
            )
