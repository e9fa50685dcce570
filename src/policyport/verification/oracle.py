"""Asking the original what it does, in the signature's names."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, first_line, raise_if_ours
from policyport.contract.manifest import Manifest
from policyport.contract.progress import with_progress
from policyport.contract.reference import Reference, ReferenceInput
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import nest, pick
from policyport.contract.trace import Arrays, Trace
from policyport.contract.values import has_no_action
from policyport.runtime.runners import Runner

_KEYWORDS = (Role.ACTION_MASK, Role.REWARD, Role.TARGET_RETURN)


class OutsideDomain(InputError):
    """The original itself raises on an input, or gives NaN for a whole number."""


class PastTheLimit(OutsideDomain):
    """The export gives no action on an input, so the original is not asked."""


@dataclass(frozen=True)
class Answers:
    """What the original does on those of some inputs that lie within its domain."""

    steps: list[Trace]
    kept: list[int]  # the number of each among the inputs
    errors: list[OutsideDomain]  # what it raised on others; on the rest it gave NaN or infinity


class Oracle:
    """Asks `reference`. With a `scout`, an export of a policy whose loops have a limit, it asks that first.

    The original knows no limit, and on an input that reaches it may never return.
    """

    def __init__(self, manifest: Manifest, reference: Reference, scout: Runner | None = None) -> None:
        self.manifest, self._reference, self._scout = manifest, reference, scout
        self._observation = manifest.signature.having(Role.OBSERVATION)
        self._keywords = manifest.signature.having(*_KEYWORDS)
        self._actions = manifest.signature.having(Role.ACTION)
        self._extras = manifest.signature.having(Role.EXTRA)
        self._noise = manifest.signature.having(Role.NOISE) if manifest.needs_noise else ()

    def step(
        self, inputs: Arrays, state: Any = None, *, sample: bool = False, taken: Any = None
    ) -> tuple[Trace, Any]:
        """A trace of one step, and the state after it. `inputs` has one row; no state starts an episode."""
        is_first, (state, scouted) = state is None, state or (None, None)
        if self._scout:
            scouted = self._scouted(self._scout, inputs, scouted)
        # Copies, because a forward pass may write to its inputs.
        parts = {spec.path: inputs[spec.name].copy() for spec in self._observation}
        keywords = {spec.role.value: inputs[spec.name].copy() for spec in self._keywords}
        observation = nest(self.manifest.observation_space, parts)
        noise = [(spec, inputs[spec.name]) for spec in self._noise]
        query = ReferenceInput(observation, state, taken=taken, sample=sample, noise=noise, **keywords)
        try:
            answer = self._reference(query)
            outputs = {spec.name: _row(spec, pick(answer.action, spec.path)) for spec in self._actions}
            outputs |= {
                spec.name: _row(spec, answer.extras[spec.path]) for spec in self._extras if not sample
            }
        except Exception as error:
            raise_if_ours(error)
            raise OutsideDomain(f"The original policy fails on an input ({first_line(error)}).") from error
        scores = {
            spec.name: np.array(answer.scores[spec.path], np.float32).reshape(1, *spec.shape, -1)
            for spec in self._actions
            if spec.path in answer.scores
        }
        return Trace(inputs, np.array([is_first]), outputs, scores), (answer.state, scouted)

    def _scouted(self, scout: Runner, inputs: Arrays, state: Arrays | None) -> Arrays:
        signature = self.manifest.signature
        given = {spec.name: inputs[spec.name].astype(spec.dtype) for spec in signature.step_inputs}
        outputs = scout(given | (state or signature.initial_state(1)))
        if has_no_action(self._actions, outputs).any():
            raise PastTheLimit(
                "On an input, a loop of the policy needs more iterations than --set max_iterations allows."
            )
        return {before.name: outputs[after.name] for before, after in signature.state_pairs}

    def answer(self, probes: Trace) -> Answers:
        """Ask about each step. After one that is outside the domain, a new episode starts."""
        answers, state = Answers([], [], []), None
        for index, starts in with_progress(list(enumerate(probes.episode_start))):
            inputs = {name: array[index : index + 1] for name, array in probes.inputs.items()}
            starts = starts or answers.kept[-1:] != [index - 1]
            try:
                step, state = self.step(inputs, None if starts else state)
            except OutsideDomain as error:
                answers.errors.append(error)
                continue
            if is_finite(step):
                answers.steps.append(replace(step, episode_start=np.array([starts])))
                answers.kept.append(index)
        return answers


def _row(spec: TensorSpec, value: Any) -> np.ndarray:
    array = np.array(value).reshape(1, *spec.shape)
    if spec.dtype != "float32" and not np.isfinite(array).all():
        raise OutsideDomain(
            f"The original policy gives NaN for {spec.name}. Check its weights and normaliser."
        )
    with np.errstate(over="ignore"):
        return array.astype(spec.dtype)


def is_finite(step: Trace) -> bool:
    best_scores = (scores.max(axis=-1) for scores in step.scores.values())
    return all(np.isfinite(array).all() for array in (*step.outputs.values(), *best_scores))
