"""Trace a TensorFlow graph down to plain ops, which tf2onnx then converts."""
