"""Tracing plain numpy code, such as that of an environment's wrappers, with no other library."""
