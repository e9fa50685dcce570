"""JAX functions, converted by jax2onnx."""
