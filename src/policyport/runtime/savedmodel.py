"""Runs SavedModels in TensorFlow."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.targets import SAVEDMODEL
from policyport.extras import require
from policyport.runtime.batching import any_rows
from policyport.runtime.hardware import Hardware
from policyport.runtime.runners import Runner
from policyport.runtime.silence import native_silence


def open_policy(folder: Path, manifest: Manifest, hardware: Hardware) -> Runner:
    hardware.require_one_thread(
        "TensorFlow sets its threads for the whole process, by TF_NUM_INTRAOP_THREADS."
    )
    return any_rows(_open(folder / SAVEDMODEL.path), manifest.targets["savedmodel"].batch)


def open_program(folder: Path, name: str) -> Runner:
    return _open(folder / name)


def _open(folder: Path) -> Runner:
    """Load the model in a session, as TensorFlow Serving does."""
    with native_silence():
        tf = require("tensorflow", SAVEDMODEL.extra)
        saved = require("tensorflow.core.protobuf.saved_model_pb2", SAVEDMODEL.extra).SavedModel()
        saved.ParseFromString((folder / "saved_model.pb").read_bytes())
        (meta_graph,) = (found for found in saved.meta_graphs if list(found.meta_info_def.tags) == ["serve"])
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
        # A step is too small to share out, so it runs on the calling thread. A GPU rounds differently.
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1, device_count={"GPU": 0})
        session = tf.compat.v1.Session(graph=graph, config=config)
        signature = meta_graph.signature_def["serving_default"]
        sources, results = list(signature.inputs), list(signature.outputs)
        options = require("tensorflow.core.protobuf.config_pb2", SAVEDMODEL.extra).CallableOptions(
            feed=[signature.inputs[name].name for name in sources],
            fetch=[signature.outputs[name].name for name in results],
        )
        call = session._make_callable_from_options(options)  # the public one costs ten times more per call

    def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = call(*(np.asarray(inputs[name]) for name in sources))
        return dict(zip(results, map(np.asarray, arrays), strict=True))

    return run
