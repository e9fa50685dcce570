"""Convert JAX functions with jax2onnx."""
