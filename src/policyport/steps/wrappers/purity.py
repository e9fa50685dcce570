"""Refusing a wrapper with memory, a clock or random draws, which a trace would freeze."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.spaces import Leaf, Space
from policyport.frontends import trees
from policyport.frontends.numpy.array import UntraceableError
from policyport.frontends.numpy.tracing import located, trace_numpy
from policyport.frontends.purity.examining import FrozenReadingError, examine
from policyport.frontends.purity.readings import CHANCE
from policyport.frontends.purity.trials import Trial
from policyport.frontends.purity.values import contents
from policyport.graph.builder import Builder
from policyport.steps.base import Memory, Step
from policyport.steps.wrappers.stepping import WrapperStep, cannot_build_in

_SAMPLES = 3


def require_pure(steps: Sequence[Step], observation_space: Space | None, action_space: Space) -> None:
    """Pass a few observations and actions through the steps, and examine each that will be traced."""
    observations = _samples_of(observation_space) if observation_space else []
    actions = _samples_of(action_space)
    with np.errstate(all="ignore"):
        for step in steps:
            if step.stages_in and isinstance(step, WrapperStep) and not step.has_formula:
                observations = _examined(step, observations)
            elif step.stages_in:
                batches = (trees.map_arrays(lambda x: x[np.newaxis], row) for row in observations)
                observations = [
                    trees.map_arrays(lambda x: x[0], step.original_observe(x, Memory())) for x in batches
                ]
        for step in reversed(steps):
            if step.stages_out and isinstance(step, WrapperStep):
                actions = _examined(step, actions)


def _examined(step: WrapperStep, samples: list[Any]) -> list[Any]:
    """Give what `step` makes of `samples`, unless that rests on anything else."""

    def call() -> list[Any]:
        return [step.apply(sample, {}) for sample in samples]

    def outcome(trial: Trial) -> Any:
        return _ops_on(step, samples[0]), contents(call())

    try:
        remembered = examine(step.apart, call, outcome).remembered
        results = call()
    except FrozenReadingError as error:
        does = "draws at random: it uses" if error.sources[0].startswith(CHANCE) else "reads"
        raise cannot_build_in(step.wrapper, f"it {does} {', '.join(error.sources)}{_place(step)}") from error
    except Exception as error:
        raise cannot_build_in(step.wrapper, located(error)) from error
    if remembered:
        raise cannot_build_in(step.wrapper, f"it keeps memory in {', '.join(remembered)}{_place(step)}")
    if contents(results) != contents(call()):
        raise cannot_build_in(step.wrapper, f"it draws at random, or keeps memory{_place(step)}")
    return results


def _ops_on(step: WrapperStep, sample: Any) -> list[int]:
    """Hash the ops that a trace gives, since an op such as a wide clip may leave each sample as it is."""

    @cache
    def behind(value: Any) -> int:
        if value is None or (node := value.producer()) is None:
            return hash(value and (contents(value.const_value.numpy()) if value.const_value else value.name))
        return hash((node.op_type, repr(dict(node.attributes)), *map(behind, node.inputs)))

    builder, parts = Builder(), trees.arrays(sample)
    inputs = {at: builder.input(str(at), spaces.contract_dtype(x.dtype), x.shape) for at, x in parts.items()}
    with suppress(UntraceableError):  # it may yet be built in as a table
        traced = trace_numpy(lambda row: step.call(step.apart, row), trees.filled(sample, inputs))
        return [behind(x.value) for x in trees.arrays(traced).values()]
    return []


def _place(step: WrapperStep) -> str:
    function = vars(step.wrapper).get("func") or getattr(step.wrapper, step.method, None)
    code = getattr(function, "__code__", None)
    return f", at {code.co_filename}:{code.co_firstlineno}" if code else ""


def _samples_of(space: Space) -> list[Any]:
    """Draw a few values from `space`, nested and without a batch axis."""
    rng = np.random.default_rng(0)

    def drawn(leaf: Leaf) -> Any:
        low = np.maximum(leaf.low, np.minimum(leaf.high, 1) - 256)
        high = np.minimum(leaf.high, low + 512) + (leaf.dtype != "float32") * 0.999
        values = rng.uniform(low, high, leaf.shape)
        return (values if leaf.dtype == "float32" else np.floor(values)).astype(leaf.dtype)[()]

    leaves = spaces.leaves(space)
    return [spaces.nest(space, {path: drawn(leaf) for path, leaf in leaves.items()}) for _ in range(_SAMPLES)]
