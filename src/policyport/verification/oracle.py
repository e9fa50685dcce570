"""Asking the original what it does, in the signature's names."""

from typing import Any

import numpy as np

from policyport.contract.errors import InputError, calling_user_code
from policyport.contract.manifest import Manifest
from policyport.contract.reference import Reference, ReferenceInput
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import nest, pick
from policyport.contract.trace import Arrays, Trace

_KEYWORDS = (Role.ACTION_MASK, Role.REWARD, Role.TARGET_RETURN)
_FIX = (
    "If that input is not one that the policy can meet, pass env= or an example= so that verification "
    "knows the real ones."
)


class Oracle:
    def __init__(self, manifest: Manifest, reference: Reference) -> None:
        self.manifest, self._reference = manifest, reference
        self._observation = manifest.signature.having(Role.OBSERVATION)
        self._keywords = manifest.signature.having(*_KEYWORDS)
        self._actions = manifest.signature.having(Role.ACTION)
        self._extras = manifest.signature.having(Role.EXTRA)

    def step(self, inputs: Arrays, state: Any = None, *, sample: bool = False) -> tuple[Trace, Any]:
        """A trace of one step, and the state after it. `inputs` has one row; no state starts an episode."""
        # Copies, because a forward pass may write to its inputs.
        parts = {spec.path: inputs[spec.name].copy() for spec in self._observation}
        keywords = {spec.role.value: inputs[spec.name].copy() for spec in self._keywords}
        query = ReferenceInput(nest(self.manifest.observation_space, parts), state, sample=sample, **keywords)
        with calling_user_code("The original policy failed on an input from its own space", _FIX):
            answer = self._reference(query)
            outputs = {spec.name: _row(spec, pick(answer.action, spec.path)) for spec in self._actions}
            outputs |= {
                spec.name: _row(spec, answer.extras[spec.path]) for spec in self._extras if not sample
            }
        scores = {
            spec.name: np.array(answer.scores[spec.path], np.float32).reshape(1, *spec.shape, -1)
            for spec in self._actions
            if spec.path in answer.scores
        }
        return Trace(inputs, np.array([state is None]), outputs, scores), answer.state

    def answer(self, probes: Trace) -> Trace:
        """`probes`, with what the original does on them."""
        steps, state = [], None
        for index, starts in enumerate(probes.episode_start):
            inputs = {name: array[index : index + 1] for name, array in probes.inputs.items()}
            step, state = self.step(inputs, None if starts else state)
            steps.append(step)
        answered = Trace.join(steps)
        return Trace(probes.inputs, probes.episode_start, answered.outputs, answered.scores)


def _row(spec: TensorSpec, value: Any) -> np.ndarray:
    array = np.array(value).reshape(1, *spec.shape)
    if spec.dtype != "float32" and not np.isfinite(array).all():
        raise InputError(f"The original policy gives NaN for {spec.name}. Check its weights and normaliser.")
    with np.errstate(over="ignore"):
        return array.astype(spec.dtype)
