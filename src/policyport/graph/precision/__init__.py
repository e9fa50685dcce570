"""Storing weights in fewer bits: how each layer is rounded, and which layers are."""
