"""ONNX files in the conventions of game engines.

Each engine has a module that wraps the policy's graph, and a model of what the engine does around the file.
The trace is replayed through that model.
"""
