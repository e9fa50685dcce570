"""Run a SavedModel folder in a session of its own.

`tf.saved_model.load` fails on a TF-Agents policy without TensorFlow Probability.
A session needs only the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.trace import Arrays
from policyport.files.reading import check_file
from policyport.frontends.tensorflow.safety import check_graph

_COPY_AGAIN = "Copy the whole folder again, with variables/ inside."


@dataclass(frozen=True)
class Port:
    """A port is an input or an output of a signature."""

    tensor: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None  # with the batch axis

    @property
    def row_shape(self) -> tuple[int, ...]:
        if not self.shape or None in self.shape[1:]:
            fix = "Give its spec a full shape, and save it again."
            raise InputError(f"{self.tensor} has no fixed shape. {fix}")
        return tuple(int(length or 0) for length in self.shape[1:])


def open_session(graph_def: Any) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0}, allow_soft_placement=True, inter_op_parallelism_threads=-1
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # run the ops as they were saved
    return tf.compat.v1.Session(graph=graph, config=config)


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    meta: Any  # its MetaGraphDef

    @classmethod
    def read(cls, folder: Path) -> SavedModel:
        """Parse the folder's graph. Nothing runs."""
        binary = folder / "saved_model.pb"
        file = binary if binary.exists() else folder / "saved_model.pbtxt"
        check_file(file)
        saved = saved_model_pb2.SavedModel()
        with as_input_error(f"{file} is truncated or damaged", _COPY_AGAIN):
            if file == binary:
                saved.ParseFromString(file.read_bytes())
            else:
                text_format.Parse(file.read_text(), saved)
            serving = [meta for meta in saved.meta_graphs if list(meta.meta_info_def.tags) == ["serve"]]
            return cls(folder, (serving or saved.meta_graphs)[0])

    @property
    def signatures(self) -> list[str]:
        return sorted(name for name in self.meta.signature_def if not name.startswith("__"))

    def inputs(self, signature: str) -> dict[str, Port]:
        return _ports(self.meta.signature_def[signature].inputs)

    def outputs(self, signature: str) -> dict[str, Port]:
        return _ports(self.meta.signature_def[signature].outputs)

    def with_graph(self, graph_def: Any) -> SavedModel:
        """Put the same variables and signatures on an edited graph."""
        meta = type(self.meta)(
            graph_def=graph_def, signature_def=self.meta.signature_def, saver_def=self.meta.saver_def
        )
        return replace(self, meta=meta)

    def function(self, signature: str, also: Sequence[str] = ()) -> Callable[[Mapping[str, Any]], Arrays]:
        """Make a function that calls `signature`. The tensors in `also` come back too, by their names."""
        inputs = self.inputs(signature)
        fetched = {key: port.tensor for key, port in self.outputs(signature).items()} | {x: x for x in also}
        session = self.session

        def call(given: Mapping[str, Any]) -> Arrays:
            feeds = {port.tensor: np.asarray(given[key], port.dtype) for key, port in inputs.items()}
            return dict(zip(fetched, session.run(list(fetched.values()), feeds), strict=True))

        return call

    def variable(self, name: str) -> np.ndarray:
        """Read the restored value of the variable whose node is `name`."""
        with self.session.graph.as_default() as graph:
            node = graph.get_operation_by_name(name)
            tensor = node.outputs[0]
            if node.type == "VarHandleOp":
                tensor = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=node.get_attr("dtype"))
        return self.session.run(tensor)

    @cached_property
    def session(self) -> Any:
        """Open a session and restore the variables. The initialisers, which may load assets, never run."""
        saver = self.meta.saver_def
        with as_input_error(f"The graph in {self.folder} is damaged", _COPY_AGAIN):
            signatures = self.meta.signature_def
            acting = [x.name for name in self.signatures for x in signatures[name].outputs.values() if x.name]
            check_graph(self.meta.graph_def, acting, filter(None, [saver.restore_op_name]))
            session = open_session(self.meta.graph_def)
        if any(node.op in ("VarHandleOp", "VariableV2") for node in self.meta.graph_def.node):
            prefix = self._checkpoint()
            problem = f"The variables in {self.folder} are damaged or another model's"
            with as_input_error(problem, _COPY_AGAIN):
                session.run(saver.restore_op_name, {saver.filename_tensor_name: str(prefix)})
        return session

    def _checkpoint(self) -> Path:
        folder = self.folder / "variables"
        index, shards = folder / "variables.index", sorted(folder.glob("variables.data-*"))
        if not index.exists() or not shards:
            missing = "variables.data-*" if index.exists() else index.name
            raise InputError(
                f"{self.folder} is missing its variables, which are the weights: there is no "
                f"variables/{missing}. {_COPY_AGAIN}"
            )
        for file in (index, *shards):
            check_file(file)
        return folder.resolve() / "variables"


def _ports(infos: Mapping[str, Any]) -> dict[str, Port]:
    ports = {}
    for key, info in sorted(infos.items()):
        dtype, shape = tf.as_dtype(info.dtype or tf.string), tf.TensorShape(info.tensor_shape)
        if not info.name or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            raise InputError(
                f"The signature's {key} is not a dense tensor of numbers. Save the model with a signature "
                "that takes the observation and returns the action as plain tensors."
            )
        lengths = None if shape.rank is None else tuple(shape)
        ports[key] = Port(info.name, np.dtype(dtype.as_numpy_dtype), lengths)
    return ports
