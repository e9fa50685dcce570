"""The heads of a TF-Agents policy, and the training losses for TensorFlow to differentiate on its own ops."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from policyport.graph.builder import Tensor
from policyport.sources.learning import Lesson, Offer, adopt_parameters, check_actor_critic, check_q_learning
from policyport.sources.pipeline import Pipeline
from policyport.sources.tensorflow import patterns
from policyport.sources.tensorflow.convert import embed
from policyport.sources.tensorflow.flat import FlatGraph, flatten
from policyport.sources.tensorflow.saved_model import open_session
from policyport.sources.tensorflow.values import Value, op, substitute
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.spaces import Space
from policyport.spec.trace import Arrays
from policyport.spec.training import FORBIDDEN, Head, action_unit

if TYPE_CHECKING:
    from policyport.sources.tensorflow.agents import TracedAgent

# Keras's names for what learns. A normaliser's statistics are variables too, under other names.
_PARAMETER = re.compile(r"(^|/)(\w*kernel|bias|gamma|beta|alpha|embeddings)(_\d+)?$")
_MID_EPISODE = {"step_type": 1, "reward": 0, "discount": 1}


def offer(pipeline: Pipeline, agent: TracedAgent, network: str, space: Space) -> Offer:
    objective = str(pipeline.options.train)
    check_q_learning(objective, space, bool(agent.scores) and "Actor" not in network)
    check_actor_critic(objective, has_critic=False)
    ends = _heads(agent, space, objective)
    inputs = {path: agent.inputs[key] for path, key in agent.specs.observation.keys.items()}
    heads = embed(pipeline, {x: pipeline.observation[path] for path, x in inputs.items()}, ends)
    flat = flatten(list(inputs.values()), list(ends.values()))
    if flat.rows:
        raise InputError(
            "--train needs a policy that takes any number of rows. Save it with batch_size=None."
        )
    names = {name.removesuffix(":0") for name in flat.weights}
    parameters = adopt_parameters(
        pipeline.builder, lambda x: x if x in names and _PARAMETER.search(x) else None
    )
    gradients = _Gradients(flat, objective, list(inputs), heads)
    return Offer(parameters, heads, f"TensorFlow {tf.__version__}", gradients)


def _heads(agent: TracedAgent, space: Space, objective: str) -> dict[Head, Value]:
    ends = {
        ("action", *path): agent.greedy.ends["action", path]
        for path, leaf in spaces.leaves(space).items()
        if leaf.dtype == "float32"
    }
    for path, scores in agent.scores.items():
        if objective == "dqn" and (q_values := patterns.q_values_of(scores)) is not scores:  # no temperature
            allowed = op("Greater", scores, scores.constant(FORBIDDEN / 2, scores.sample.dtype))
            scores = op("SelectV2", allowed, q_values, scores.constant(FORBIDDEN, scores.sample.dtype))
        shape = [-1, *spaces.leaves(space)[path].shape, scores.sample.shape[-1]]
        ends[("scores", *path)] = op("Reshape", scores, scores.constant(shape, np.int32))
    scalars = {
        agent.inputs[key]: _MID_EPISODE[name] for name, keys in agent.specs.scalars.items() for key in keys
    }
    return substitute(ends, {value: value.filled(number) for value, number in scalars.items()})


class _Gradients:
    """A session feeds any tensor, so the weights are fed in the place of their constants."""

    def __init__(
        self, flat: FlatGraph, objective: str, paths: list[Any], heads: Mapping[Head, Tensor]
    ) -> None:
        self._session, self._objective = open_session(flat.graph_def), objective
        self._tensor = self._session.graph.get_tensor_by_name
        self._inputs = dict(zip(paths, map(self._tensor, flat.inputs), strict=True))
        self._heads = dict(zip(heads, map(self._tensor, flat.outputs), strict=True))

    def __call__(self, lesson: Lesson) -> tuple[float, Arrays]:
        with self._session.graph.as_default():
            loss = self._dqn(lesson) if self._objective == "dqn" else self._imitation(lesson)
            weights = [self._tensor(f"{name}:0") for name in lesson.weights]
            slopes = [
                tf.convert_to_tensor(x) for x in tf.gradients(loss, weights, unconnected_gradients="zero")
            ]
        number, *arrays = self._run([loss, *slopes], lesson.weights, lesson.seen)
        found = zip(lesson.weights.items(), arrays, strict=True)
        return float(number), {name: _as_in_onnx(slope, like.shape) for (name, like), slope in found}

    def _run(self, wanted: Any, weights: Arrays, seen: Any) -> Any:
        feeds = {
            x: np.reshape(spaces.pick(seen.observation, path), (-1, *x.shape[1:]))
            for path, x in self._inputs.items()
        }
        for name, array in weights.items():
            constant = self._tensor(f"{name}:0")
            feeds[constant] = _as_in_tensorflow(array, constant.shape)
        return self._session.run(wanted, feeds)

    def _dqn(self, lesson: Lesson) -> Any:
        ((path, action),) = lesson.action.items()
        scores = self._heads[("scores", *path)]
        q_values = tf.reshape(scores, (len(action), -1, scores.shape[-1]))
        online, target = (
            self._run(q_values, weights, lesson.after) for weights in (lesson.weights, lesson.target)
        )
        future = np.take_along_axis(target, online.argmax(axis=2, keepdims=True), axis=2).mean(axis=(1, 2))
        aim = lesson.batch["reward"] + lesson.batch["discount"] * future
        taken = tf.gather(q_values, action.reshape(len(action), -1), batch_dims=2)
        return tf.compat.v1.losses.huber_loss(np.broadcast_to(aim[:, np.newaxis], online.shape[:2]), taken)

    def _imitation(self, lesson: Lesson) -> Any:
        losses = []
        for path, shown in lesson.action.items():
            leaf = lesson.spaces[path]
            if leaf.dtype != "float32":
                scores = tf.maximum(self._heads[("scores", *path)], FORBIDDEN)
                losses.append(tf.nn.sparse_softmax_cross_entropy_with_logits(shown, scores))
                continue
            error = tf.reshape(self._heads[("action", *path)], shown.shape) - shown
            at_bound = ((error < 0) & (shown <= leaf.low)) | ((error > 0) & (shown >= leaf.high))
            losses.append(tf.square(tf.where(at_bound, 0.0, error / action_unit(leaf))))
        return tf.add_n([tf.reduce_mean(loss) for loss in losses])


def _as_in_onnx(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """tf2onnx turns a convolution's filters from [height, width, in, out] to [out, in, height, width]."""
    if len(shape) != 4:
        return array.reshape(shape)
    return array.reshape(*shape[2:], shape[1], shape[0]).transpose(3, 2, 0, 1)


def _as_in_tensorflow(array: np.ndarray, shape: Any) -> np.ndarray:
    return (array.transpose(2, 3, 1, 0) if array.ndim == 4 else array).reshape(shape)
