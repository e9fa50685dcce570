"""Finishing a source that is only a network: which output is the action, and the head that goes on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from policyport.graph import stages
from policyport.graph.builder import Tensor
from policyport.sources.bare_learning import Teach, offer_network, with_choices
from policyport.sources.captured import Captured
from policyport.sources.pipeline import Acted, Pipeline
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.manifest import Source
from policyport.spec.reference import Answer, Query, Reference
from policyport.spec.spaces import Box, Constant, Discrete, KeyPath, MultiDiscrete, Space

HEADS = ("argmax", "tanh", "none")
_SCORE_NAMES = ("q_values", "logits")


@dataclass(frozen=True)
class _Head:
    space: Space
    action: Tensor
    original: Callable[[np.ndarray], np.ndarray]  # for the reference


def finish_network(
    pipeline: Pipeline,
    source: Source,
    output_space: Space,
    outputs: Mapping[KeyPath, Tensor],
    network: Reference,
    teach: Teach | None = None,
) -> Captured:
    """`outputs`, and the action in each answer of `network`, hold the leaves of `output_space` by path."""
    named = isinstance(output_space, spaces.Dict) and "action" in output_space.spaces
    root: KeyPath = ("action",) if named else ()
    space = output_space.spaces["action"] if isinstance(output_space, spaces.Dict) and named else output_space
    action_paths = [(*root, *path) for path in spaces.leaves(space)]
    extras = {path: path for path in outputs if path not in action_paths}
    if not action_paths:
        raise InputError("The network returns no tensor as its action. Return one, or a dict with `action`.")
    head, kind = None, pipeline.options.head or "none"
    if kind != "none":
        if len(action_paths) > 1:
            raise InputError(
                f"--head {kind} needs one tensor, but the network returns {spaces.describe(space)}. "
                "Return a dict in which `action` is that tensor."
            )
        head = _HEADS[kind](pipeline, outputs[action_paths[0]])
    scores = {(): action_paths[0]} if kind == "argmax" else {}
    if scores:
        extras = {(name,): scores[()] for name in _SCORE_NAMES if name in pipeline.options.outputs} | extras

    def split(values: Mapping[KeyPath, Any], headed: Any) -> Acted:
        action: dict[KeyPath, Any] = (
            {(): headed} if head else {path[len(root) :]: values[path] for path in action_paths}
        )
        return Acted(
            action, *({key: values[path] for key, path in group.items()} for group in (extras, scores))
        )

    action_space = head.space if head else _as_the_environment_has_it(pipeline, space)

    def reference(query: Query) -> Answer:
        answer = network(query)
        acted = split(answer.action, head.original(answer.action[action_paths[0]]) if head else None)
        return replace(
            answer, action=spaces.nest(action_space, acted.action), extras=acted.extras, scores=acted.scores
        )

    constants = {
        "_".join(map(str, path)): leaf.value
        for path, leaf in spaces.walk(output_space)
        if named and isinstance(leaf, Constant) and path[:1] != root
    }
    acted = split(outputs, head.action if head else None)
    if pipeline.options.train:
        action_space = with_choices(action_space, acted.action)
    learning = partial(offer_network, pipeline, acted, root, action_space, teach)
    return pipeline.finish(
        source, action_space, acted, reference, constant_outputs=constants, learning=learning
    )


def _argmax(pipeline: Pipeline, scores: Tensor) -> _Head:
    if not scores.shape:
        raise InputError(
            "--head argmax needs one score per action, but the network returns one number. Leave it out."
        )
    *shape, choices = scores.shape
    env_space = pipeline.options.env.action_space if pipeline.options.env else None
    fits = isinstance(env_space, (Discrete, MultiDiscrete)) and env_space.shape == tuple(shape)
    start = np.asarray(env_space.low if fits else np.zeros(shape), int)  # type: ignore[union-attr]
    space = MultiDiscrete(np.full(shape, choices), start) if shape else Discrete(choices, int(start))
    pipeline.stage("argmax", f"the best of {choices} actions")
    best = stages.argmax(scores)
    return _Head(space, best + start if start.any() else best, lambda values: values.argmax(axis=-1) + start)


def _tanh(pipeline: Pipeline, mean: Tensor) -> _Head:
    pipeline.stage("squash", "tanh")
    squashed = stages.squash(mean.astype(np.float32))
    space = pipeline.options.env.action_space if pipeline.options.env else None
    if not (
        isinstance(space, Box) and space.shape == mean.shape and np.isfinite([space.low, space.high]).all()
    ):
        return _Head(spaces.box(mean.shape, low=-1, high=1), squashed, np.tanh)
    low, high = space.low, space.high
    pipeline.stage("rescale", f"from [-1, 1] to {spaces.describe(space)}")
    return _Head(
        replace(space, dtype="float32"),
        stages.rescale(squashed, low, high),
        lambda values: low + (np.tanh(values) + 1) * (high - low) / 2,
    )


_HEADS = {"argmax": _argmax, "tanh": _tanh}


def _as_the_environment_has_it(pipeline: Pipeline, space: Space) -> Space:
    """A network that returns integers already acts in the environment's discrete space."""
    if not pipeline.options.env:
        return space
    theirs = spaces.leaves(pipeline.options.env.action_space)

    def adopt(path: KeyPath, leaf: spaces.Leaf) -> Space:
        wanted = theirs.get(path)
        if wanted is None or isinstance(wanted, Box):
            return leaf
        if leaf.dtype == "float32" and leaf.shape != wanted.shape:
            raise InputError(
                f"The network returns {spaces.describe(leaf)}, but the environment accepts "
                f"{spaces.describe(wanted)}. If those are Q-values or logits, pass --head argmax."
            )
        return wanted if np.prod(leaf.shape) == np.prod(wanted.shape) else leaf

    return spaces.map_leaves(space, adopt)
