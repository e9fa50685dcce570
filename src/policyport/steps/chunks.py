"""The steps around a network that plans a chunk of actions at once, as [time, *action]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.settings import CHUNK_STEPS, ENSEMBLE, Settings
from policyport.contract.signature import CHUNK, QUEUE_POSITION
from policyport.contract.spaces import KeyPath, Leaf, Space
from policyport.graph import markers, stages
from policyport.graph.builder import Tensor, op
from policyport.steps.base import Memory, State, Step, Tree

PLANNED = "planned"


@dataclass(frozen=True)
class ActionQueue(Step):
    """Plays the first actions of a chunk, one in each step, and only then has the network plan again."""

    action: Leaf
    length: int  # of a chunk
    played: int
    holds_whole_chunk: bool = False

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("queue", f"{self.played} of {self.length} planned actions, and then a new plan")]

    @property
    def episode_length(self) -> int:
        return self.played + 2

    @property
    def skips_network(self) -> bool:
        return self.played > 1

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        if not self.skips_network:
            return {}
        held = self.length if self.holds_whole_chunk else self.played
        queue = np.zeros((held, *self.action.shape), self.action.dtype)
        return {"queue": queue, QUEUE_POSITION: np.zeros((), np.int32)}

    def observe(self, observation: Tree, state: State) -> Tree:
        if self.skips_network:
            position, state.one_row_only = state[QUEUE_POSITION], True
            state[PLANNED] = op("Or", position < 1, position > self.played - 1)
        return observation

    def when_planning(self, state: State, fresh: Sequence[Tensor], held: Sequence[Tensor]) -> list[Tensor]:
        """Take `fresh` in a step that plans, and else `held`. What only `fresh` needs runs only then."""
        if not (self.skips_network and held):
            return list(fresh)
        alike = [new.reshape(old.shape).astype(old.dtype) for new, old in zip(fresh, held, strict=True)]
        return markers.choose(state[PLANNED], alike, held, "plan")

    def act(self, action: Tensor, state: State) -> Tensor:
        if not self.skips_network:
            first = op("Gather", action, 0, axis=1)
            is_number = op("Equal", *[op("Gather", op("Flatten", first), 0, axis=1)] * 2)
            state[CHUNK], state[PLANNED] = action, op("Or", is_number, op("Not", is_number))  # always
            return first
        fresh = stages.window(action, 1, 0, state["queue"].shape[0])
        (queue,) = self.when_planning(state, [fresh], [state["queue"]])
        position = op("Where", state[PLANNED], np.int32(0), state[QUEUE_POSITION])
        state.update({"queue": queue, CHUNK: queue, QUEUE_POSITION: position + 1})
        return op("Gather", queue, position, axis=1).reshape(self.action.shape)

    def original_observe(self, observation: Tree, memory: Memory) -> Tree:
        memory[PLANNED] = np.array([not memory.get("waiting")])
        return observation

    def original_act(self, action: np.ndarray, memory: Memory) -> np.ndarray:
        if memory[PLANNED].all():
            memory[CHUNK], memory["waiting"] = action, list(action.swapaxes(0, 1)[: self.played])
        first, *memory["waiting"] = memory["waiting"]
        return np.asarray(first)


@dataclass(frozen=True)
class TemporalEnsemble(Step):
    """Averages each action of a chunk with what earlier chunks planned for the same step, as ACT does.

    The i-th oldest of them weighs exp(-coefficient * i). The network must plan in every step.
    """

    action: Leaf
    length: int
    coefficient: float

    @property
    def stages_out(self) -> Sequence[Stage]:
        return [Stage("temporal ensemble", f"weights of exp({-self.coefficient:g} i), the oldest first")]

    @property
    def episode_length(self) -> int:
        return self.length + 2

    def initial_state(self, observed: Space) -> Mapping[str, np.ndarray]:
        if self.length == 1:
            return {}
        averages = np.zeros((self.length - 1, *self.action.shape), np.float32)
        return {"ensemble": averages, "ensembled": np.zeros((), np.int32)}

    def act(self, action: Tensor, state: State) -> Tensor:
        if self.length == 1:
            return action
        overlap = self.length - 1
        chunks = stages.clip(state["ensembled"], 0, overlap)
        earlier = op("Min", chunks.reshape((1,)), np.arange(overlap, 0, -1, dtype=np.int32))
        share = op("Gather", self._shares_of_newest(), earlier).reshape(
            (overlap, *(1 for _ in self.action.shape))
        )
        averages = state["ensemble"] + (stages.window(action, 1, 0, overlap) - state["ensemble"]) * share
        chunk = op("Concat", averages, stages.window(action, 1, overlap, self.length), axis=1)
        state["ensemble"] = stages.window(chunk, 1, 1, self.length)
        state["ensembled"] = op("Min", chunks + 1, np.int32(overlap))
        return chunk

    def _shares_of_newest(self) -> np.ndarray:
        """Tabulate the newest action's share of the average, by how many came before it."""
        with np.errstate(over="ignore"):
            return (1 / np.cumsum(np.exp(self.coefficient * np.arange(self.length)))).astype(np.float32)

    def original_act(self, action: np.ndarray, memory: Memory) -> np.ndarray:
        memory["plans"] = [*(plan[1:] for plan in memory.get("plans", []) if len(plan) > 1), action[0]]
        averages = []
        for ahead in range(self.length):
            planned = [plan[ahead] for plan in memory["plans"] if ahead < len(plan)]
            exponents = -self.coefficient * np.arange(len(planned))
            averages.append(np.average(planned, axis=0, weights=np.exp(exponents - exponents.max())))
        return np.array([averages])


def plan_outputs(left: Mapping[str, Any]) -> dict[KeyPath, Any]:
    """Pick what `--outputs chunk` gives from the state or the memory of a queue that has acted."""
    return {(name,): left[name] for name in (CHUNK, PLANNED)}


def asked_playing(settings: Settings) -> tuple[int | None, float | None]:
    """Read how many actions of a chunk the user wants played, and the coefficient of an ensemble."""
    played, coefficient = CHUNK_STEPS.read(settings), ENSEMBLE.read(settings)
    if coefficient is not None and played not in (None, 1):
        raise InputError(
            "An ensemble plans in every step, so --set chunk_steps does not go with it. Leave one out."
        )
    return played, coefficient


def require_within_chunk(played: int, length: int) -> None:
    if played > length:
        raise InputError(
            f"--set chunk_steps is {played}, but a chunk has {length} actions. Play at most those."
        )
