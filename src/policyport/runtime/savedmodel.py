"""Runs SavedModels in TensorFlow."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.targets import SAVEDMODEL
from policyport.extras import require
from policyport.runtime.batching import any_rows
from policyport.runtime.hardware import Hardware
from policyport.runtime.runners import Runner
from policyport.runtime.silence import native_silence

# TensorFlow reads this once, as it starts. Without it, all sessions share the threads of the first.
_OWN_THREADS = "TF_OVERRIDE_GLOBAL_THREADPOOL"


def open_policy(folder: Path, manifest: Manifest, hardware: Hardware) -> Runner:
    return any_rows(_open(folder / SAVEDMODEL.path, hardware.threads), manifest.targets["savedmodel"].batch)


def open_program(folder: Path, name: str) -> Runner:
    return _open(folder / name)


def _session_threads(threads: int) -> int:
    """Give the size of a session's own pool, or 0 where it has to use that of the process."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault(_OWN_THREADS, "true")
    if os.environ.get(_OWN_THREADS, "").lower() in ("1", "true"):
        return threads
    if threads > 1:
        raise InputError(
            "TensorFlow was started with one pool of threads for the whole process. "
            f"Set {_OWN_THREADS}=true before it is imported, or leave out threads."
        )
    return 0


def _open(folder: Path, threads: int = 1) -> Runner:
    """Load the model in a session, as TensorFlow Serving does."""
    threads = _session_threads(threads)
    with native_silence():
        tf = require("tensorflow", SAVEDMODEL.extra)
        saved = require("tensorflow.core.protobuf.saved_model_pb2", SAVEDMODEL.extra).SavedModel()
        saved.ParseFromString((folder / "saved_model.pb").read_bytes())
        (meta_graph,) = (found for found in saved.meta_graphs if list(found.meta_info_def.tags) == ["serve"])
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
        # Ops follow one another on the calling thread, and share their own work. A GPU rounds differently.
        config = tf.compat.v1.ConfigProto(
            inter_op_parallelism_threads=-1, intra_op_parallelism_threads=threads, device_count={"GPU": 0}
        )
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
