"""An ONNX file from another exporter, or a policy.onnx away from its bundle."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.sniff import comes_from, head

NAME = "an ONNX model"
OPTIONS = (
    "head",
    "sample",
)

_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")  # an IR version, and the next field


def recognises(source: Any) -> bool:
    if not isinstance(source, Path):
        return comes_from(source, "onnx", "onnx_ml_pb2") and type(source).__name__ == "ModelProto"
    if not source.is_file():
        return False
    start = head(source)
    return bool(_START.match(start)) or (source.suffix.lower() == ".onnx" and not start.startswith(b"PK"))


def describe(path: Path) -> dict[str, str]:
    from policyport.sources.onnx_file.reading import facts

    return facts(path)


def capture(source: Any, options: SourceOptions) -> Captured:
    from policyport.sources.onnx_file.network import capture_network
    from policyport.sources.onnx_file.own import capture_own, carried_manifest
    from policyport.sources.onnx_file.reading import read_model

    origin = str(source) if isinstance(source, Path) else "The model"
    model = read_model(source, origin)
    if manifest := carried_manifest(model, origin):
        return capture_own(model, manifest, origin, options)
    return capture_network(model, origin, options)
