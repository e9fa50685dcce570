"""State the training losses in TensorFlow, for it to differentiate on the original's ops."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.spaces import KeyPath
from policyport.contract.trace import Arrays
from policyport.contract.training import FORBIDDEN, Head, action_unit
from policyport.frontends import trees
from policyport.frontends.step import HeadsOf, StepInput, StepOutput, TrainableNetwork, TrainingBatch
from policyport.frontends.tensorflow.flat import flatten
from policyport.frontends.tensorflow.saved_model import open_session
from policyport.graph.builder import Builder
from policyport.graph.parameters import adopt_parameters

# Keras's names for what learns. A normaliser's statistics are variables too, under other names.
_PARAMETER = re.compile(r"(^|/)(\w*kernel|bias|gamma|beta|alpha|embeddings)(_\d+)?$")


def trainable_network(
    inputs: StepInput, output: StepOutput, builder: Builder, objective: str, heads_of: HeadsOf
) -> TrainableNetwork:
    """Differentiate `objective` on the deterministic step whose values `inputs` and `output` hold."""
    given, results = trees.arrays(inputs), trees.arrays(output)
    flat = flatten(list(given.values()), list(results.values()))
    if flat.rows:
        fix = "Save it with batch_size=None."
        raise InputError(f"--train needs a policy that takes any number of rows. {fix}")
    names = {name.removesuffix(":0") for name in flat.weights}
    parameters = adopt_parameters(builder, lambda x: x if x in names and _PARAMETER.search(x) else None)
    session = open_session(flat.graph_def)
    with session.graph.as_default() as graph:
        tensors = dict(zip(results, map(graph.get_tensor_by_name, flat.outputs), strict=True))
        found = heads_of(trees.filled(output, tensors), tf.experimental.numpy)
        heads = {head: tf.cast(x, tf.float32) for head, x in found.items()}
    gradients = _Gradients(session, objective, dict(zip(given, flat.inputs, strict=True)), heads)
    return TrainableNetwork(parameters, f"TensorFlow {tf.__version__}", gradients)


class _Gradients:
    """A session feeds any tensor, so the weights are fed in the place of their constants."""

    def __init__(
        self, session: Any, objective: str, inputs: dict[KeyPath, str], heads: dict[Head, Any]
    ) -> None:
        self._session, self._objective, self._heads = session, objective, heads
        self._tensor = session.graph.get_tensor_by_name
        self._inputs = {path: self._tensor(name) for path, name in inputs.items()}

    def __call__(self, batch: TrainingBatch) -> tuple[float, Arrays]:
        with self._session.graph.as_default():
            loss = self._dqn(batch) if self._objective == "dqn" else self._imitation(batch)
            weights = [self._tensor(f"{name}:0") for name in batch.weights]
            sparse_or_dense = tf.gradients(loss, weights, unconnected_gradients="zero")
            gradients = list(map(tf.convert_to_tensor, sparse_or_dense))
        number, *arrays = self._run([loss, *gradients], batch.weights, batch.inputs)
        found = zip(batch.weights.items(), arrays, strict=True)
        return float(number), {name: _as_in_onnx(gradient, like.shape) for (name, like), gradient in found}

    def _run(self, wanted: Any, weights: Arrays, inputs: Any) -> Any:
        feeds = {x: np.reshape(spaces.pick(inputs, at), (-1, *x.shape[1:])) for at, x in self._inputs.items()}
        for name, array in weights.items():
            constant = self._tensor(f"{name}:0")
            feeds[constant] = _as_in_tensorflow(array, constant.shape)
        return self._session.run(wanted, feeds)

    def _dqn(self, batch: TrainingBatch) -> Any:
        ((path, action),) = batch.action.items()
        scores = self._heads[("scores", *path)]
        q_values = tf.reshape(scores, (len(action), -1, scores.shape[-1]))
        online = self._run(q_values, batch.weights, batch.next_inputs)
        target = self._run(q_values, batch.target_weights, batch.next_inputs)
        future = np.take_along_axis(target, online.argmax(axis=2, keepdims=True), axis=2).mean(axis=(1, 2))
        aim = batch.arrays["reward"] + batch.arrays["discount"] * future
        taken = tf.gather(q_values, action.reshape(len(action), -1), batch_dims=2)
        return tf.compat.v1.losses.huber_loss(np.broadcast_to(aim[:, np.newaxis], online.shape[:2]), taken)

    def _imitation(self, batch: TrainingBatch) -> Any:
        losses = []
        for path, shown in batch.action.items():
            leaf = batch.spaces[path]
            if leaf.dtype != "float32":
                scores = tf.maximum(self._heads[("scores", *path)], FORBIDDEN)
                losses.append(tf.nn.sparse_softmax_cross_entropy_with_logits(shown, scores))
                continue
            error = tf.reshape(self._heads[("action", *path)], shown.shape) - shown
            at_bound = ((error < 0) & (shown <= leaf.low)) | ((error > 0) & (shown >= leaf.high))
            losses.append(tf.square(tf.where(at_bound, 0.0, error / action_unit(leaf))))
        return tf.add_n([tf.reduce_mean(loss) for loss in losses])


def _as_in_onnx(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Lay a weight out as tf2onnx does, whose filters are [out, in, h, w] instead of [h, w, in, out]."""
    if len(shape) != 4:
        return array.reshape(shape)
    return array.reshape(*shape[2:], shape[1], shape[0]).transpose(3, 2, 0, 1)


def _as_in_tensorflow(array: np.ndarray, shape: Any) -> np.ndarray:
    return (array.transpose(2, 3, 1, 0) if array.ndim == 4 else array).reshape(shape)
