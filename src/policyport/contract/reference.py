"""The original policy, as verification sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from policyport.contract.branches import Forcing
from policyport.contract.noise import Drawing
from policyport.contract.signature import TensorSpec
from policyport.contract.spaces import KeyPath

DEFAULT_TOLERANCE = 1e-4


class Witness(str, Enum):
    """What an export was compared with. A proof is only as good as that."""

    FRAMEWORK = "the framework's own way of acting"
    OWN = "your own module or file"
    READING = "policyport's reading of the files"
    RECORDING = "a recording"
    TUNING = "the training program that tuned it"
    STORED = "the trace that was stored at export"  # all that is left of the original in a bundle


@dataclass(frozen=True)
class ReferenceInput:
    """One step of one episode. Arrays have the signature's types, and a batch axis of length 1."""

    observation: Any  # nested like the observation space
    state: Any = None  # the previous answer's state, or None at the start of an episode
    action_mask: np.ndarray | None = None
    reward: np.ndarray | None = None
    target_return: np.ndarray | None = None
    taken: Any = None  # in closed loop, the export's previous action, which is the one that had an effect
    sample: bool = False  # draw with the framework's own randomness, rather than act deterministically
    noise: Sequence[tuple[TensorSpec, np.ndarray]] = ()  # what a policy that needs noise is to draw


@dataclass(frozen=True)
class ReferenceOutput:
    action: Any  # nested like the action space
    state: Any = None  # opaque; a later query must leave it unchanged
    extras: Mapping[KeyPath, Any] = field(default_factory=dict)  # such as {("q_values",): ...}
    # For a discrete action, by its path: [1, *action shape, choices], whose argmax is the action less the
    # space's start. A choice that is masked or does not exist scores -inf.
    scores: Mapping[KeyPath, Any] = field(default_factory=dict)


# The framework's own public way of acting. It must share no code with capture.
Reference = Callable[[ReferenceInput], ReferenceOutput]


@dataclass(frozen=True)
class InputStatistics:
    """Where an input really lies, as a normaliser has measured it."""

    mean: np.ndarray
    std: np.ndarray
    clip: float | None = None  # in units of std

    @classmethod
    def of(cls, mean: ArrayLike, std: ArrayLike, clip: float | None = None) -> InputStatistics:
        """Give `mean` and `std` one shape, in float64. An infinite `clip` is none."""
        mean, std = np.broadcast_arrays(np.asarray(mean, np.float64), np.asarray(std, np.float64))
        return cls(mean, std, None if clip is None or np.isinf(clip) else float(clip))


@dataclass(frozen=True)
class Original:
    """What a source knows that helps to check an export against it."""

    reference: Reference
    statistics: Mapping[str, InputStatistics] = field(default_factory=dict)  # by input name
    example: Mapping[str, np.ndarray] = field(default_factory=dict)  # one known-good row, by input name
    episode_length: int = 0  # how long one episode must be to meet all of the policy's behaviour
    cases: Sequence[dict[str, np.ndarray]] = ()  # for a model: batches of valid inputs, by name
    witness: Witness = Witness.FRAMEWORK
    more_witnesses: Sequence[str] = ()  # what else the reference rests on, or has agreed with
    offsets: Mapping[str, np.ndarray] = field(default_factory=dict)  # that it subtracts, by input name
    rounds_observations: bool = False  # to float32, first of all
    forcing: Forcing | None = None
    drawing: Drawing | None = None
