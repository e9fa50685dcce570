"""Running many copies of a log through a policy at once, one in each lane of a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import QUEUE_POSITION, Role, TensorSpec
from policyport.contract.trace import Arrays
from policyport.field.log import ACTION, Log
from policyport.runtime.runners import Runner
from policyport.verification.compare import scale
from policyport.verification.replay import align_last_action

_MOST_VALUES = 2**20  # of the inputs of one call
_MOST_CLOCKS = 8192


@dataclass(frozen=True)
class Player:
    manifest: Manifest
    runner: Runner
    extras: Sequence[TensorSpec] = ()  # outputs that stand behind the action, and count as part of it
    kept: str = ""  # a state that no reset reaches

    @property
    def has_state(self) -> bool:
        return bool(self.manifest.signature.state_pairs)

    @cached_property
    def _outputs(self) -> list[TensorSpec]:
        return [*self.manifest.signature.having(Role.ACTION), *self.extras]

    @cached_property
    def is_discrete(self) -> np.ndarray:
        """Say this of each number of the action."""
        return np.concatenate([np.full(math.prod(x.shape), x.dtype != "float32") for x in self._outputs])

    @cached_property
    def rows_at_once(self) -> int:
        return max(_MOST_VALUES // sum(math.prod(x.shape) for x in self.manifest.signature.inputs), 1)

    @cached_property
    def clocks(self) -> Arrays:
        """Give, by state, all that a gait's phase or a queue's position can be. No reading shows those."""
        controller, found = self.manifest.controller, {}
        phases = dict.fromkeys(x for x in controller.observation if x.name == "phase") if controller else {}
        for spec in self.manifest.signature.having(Role.STATE):
            if spec.path == (QUEUE_POSITION,):
                found[spec.name] = np.arange(self.manifest.steps_per_plan, dtype=spec.dtype).reshape(
                    -1, *spec.shape
                )
            elif spec.path == ("phase",) and controller and spec.shape == (len(phases),):
                step, whole = np.transpose([x.advance(controller.period).as_integer_ratio() for x in phases])
                steps = np.arange(min(math.lcm(*whole.tolist()), _MOST_CLOCKS))
                found = {spec.name: (steps[:, np.newaxis] * step % whole).astype(spec.dtype)}
        return dict(list(found.items())[:1])

    def fresh(self, lanes: int = 1) -> Arrays:
        return self.manifest.signature.initial_state(lanes)

    def play_alone(self, log: Log, state: Arrays) -> tuple[np.ndarray, Arrays]:
        """Play the log from each row of `state`."""
        lanes = len(next(iter(state.values()), [0]))
        copies = {name: np.repeat(x[:, np.newaxis], lanes, axis=1) for name, x in log.values.items()}
        return self.play(copies, log.starts, state)

    def play(self, lanes: Arrays, starts: np.ndarray, state: Arrays) -> tuple[np.ndarray, Arrays]:
        """Give the actions for `lanes`, both [steps, lanes, elements], and the state that follows."""
        signature = self.manifest.signature
        steps, count = lanes[signature.step_inputs[0].name].shape[:2]
        inputs = {x.name: lanes[x.name].reshape(steps * count, *x.shape) for x in signature.step_inputs}
        size, actions = count if self.has_state else self.rows_at_once, []
        for step, first in enumerate(range(0, steps * count, size)):
            if self.has_state and starts[step]:
                state = self.fresh(count) | {name: x for name, x in state.items() if name == self.kept}
            outputs = self.runner({name: x[first : first + size] for name, x in inputs.items()} | state)
            state = {before.name: outputs[after.name].copy() for before, after in signature.state_pairs}
            parts = [outputs[spec.name] for spec in self._outputs]
            actions.append(np.hstack([x.reshape(len(x), -1) for x in parts], dtype=np.float32))
            if self.has_state and ACTION in lanes:
                error = lanes[ACTION][step] - actions[-1][:, : lanes[ACTION].shape[2]]
                align_last_action(state, self.manifest, np.where(np.isfinite(error), error, 0))
        return np.concatenate(actions).reshape(steps, count, -1), state

    def scale_of(self, actions: np.ndarray) -> np.ndarray:
        """Give what the errors of `actions` [steps, elements] are measured against."""
        specs, spaces = self._outputs, self.manifest.spaces_by_name()
        ends, scales = np.cumsum([math.prod(spec.shape) for spec in specs]), []
        for spec, part in zip(specs, np.split(np.nan_to_num(actions), ends[:-1], axis=1), strict=True):
            rows = part.reshape(len(part), *spec.shape)
            size = scale(rows, spaces.get(spec.name)) if spec.dtype == "float32" else 1.0
            scales.append(np.broadcast_to(size, rows.shape).reshape(part.shape))
        return np.hstack(scales)
