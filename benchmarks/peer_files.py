"""The files in lower precision that onnxruntime's and TensorFlow's own tools make of a float32 program."""

import shutil

import onnx

from policyport import targets
from policyport.runtime.silence import native_silence

PEERS = {"onnxruntime": "onnx", "LiteRT": "tflite"}
PRECISIONS = ("float16", "int8")


def write_peer_file(target, precision, program, folder):
    """Write `precision`.onnx or `precision`.tflite. In int8, both tools scale activations as they run."""
    with native_silence():
        {"onnx": _by_onnxruntime, "tflite": _by_tensorflow}[target](precision, program, folder)
    return folder / f"{precision}.{target}"


def _by_onnxruntime(precision, program, folder):
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    targets.write_program("onnx", program, folder, "float32")
    source, file = folder / "float32.onnx", folder / f"{precision}.onnx"
    if precision == "int8":
        quantize_dynamic(source, file, per_channel=True)
    else:
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), file)


def _by_tensorflow(precision, program, folder):
    import tensorflow as tf

    shutil.rmtree(folder / "float32_model", ignore_errors=True)
    targets.write_program("savedmodel", program, folder, "float32_model")
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "float32_model"))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    (folder / f"{precision}.tflite").write_bytes(converter.convert())
