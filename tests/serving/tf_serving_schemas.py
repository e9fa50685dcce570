"""Runs beside tensorflow-serving-api, with no policyport. Prints what its schemas make of our output."""

import json
import sys

import tensorflow as tf
from google.protobuf.json_format import ParseDict
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_pb2,
    prediction_log_pb2,
)


def rest(replies):
    status, metadata = json.loads(replies)
    versions = ParseDict(status, get_model_status_pb2.GetModelStatusResponse()).model_version_status
    signatures = ParseDict(metadata["metadata"]["signature_def"], get_model_metadata_pb2.SignatureDefMap())
    signature = signatures.signature_def["serving_default"]
    return {
        "name": ParseDict(metadata["model_spec"], model_pb2.ModelSpec()).name,
        "states": {version.version: version.State.Name(version.state) for version in versions},
        **{
            side: {
                name: [tf.as_dtype(info.dtype).name, [dim.size for dim in info.tensor_shape.dim]]
                for name, info in getattr(signature, side).items()
            }
            for side in ("inputs", "outputs")
        },
    }


def warm_up(*folders):
    """Run each warm-up request through its signature in a session."""
    return [list(_requests(folder)) for folder in folders]


def _requests(folder):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def
        for record in tf.compat.v1.io.tf_record_iterator(f"{folder}/assets.extra/tf_serving_warmup_requests"):
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            signature = signatures[request.model_spec.signature_name]
            assert {name: x.dtype for name, x in request.inputs.items()} == {
                name: x.dtype for name, x in signature.inputs.items()
            }
            feed = {signature.inputs[name].name: tf.make_ndarray(x) for name, x in request.inputs.items()}
            outputs = session.run({name: info.name for name, info in signature.outputs.items()}, feed)
            yield {"model": request.model_spec.name, **{name: x.tolist() for name, x in outputs.items()}}


if __name__ == "__main__":
    print(json.dumps({"rest": rest, "warm-up": warm_up}[sys.argv[1]](*sys.argv[2:])))
