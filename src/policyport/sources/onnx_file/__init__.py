"""An ONNX file from another exporter, or a policy.onnx away from its bundle."""

from pathlib import Path
from typing import Any

from policyport.contract.settings import FOR_BARE_NETWORKS, Setting
from policyport.environments.classes import comes_from
from policyport.files.reading import is_onnx
from policyport.sources.base import LoadedGraph, LoadedPolicy, Options, Source


def _pairs(value: Any) -> dict[str, str]:
    if not isinstance(value, str):
        return dict(value)
    pairs = [] if value.strip().lower() == "none" else [pair.split("=") for pair in value.split(",")]
    return {name.strip(): output.strip() for name, output in pairs}


STATE = Setting(
    "state", "h=h_next,c=c_next", _pairs, "each input that is state, with the output that feeds it"
)


class OnnxFile(Source):
    name = "an ONNX model"
    settings = (*FOR_BARE_NETWORKS, STATE)

    def match(self, thing: Any) -> bool:
        if not isinstance(thing, Path):
            return comes_from(thing, "onnx", "onnx_ml_pb2") and type(thing).__name__ == "ModelProto"
        return thing.is_file() and is_onnx(thing)

    def describe(self, path: Path) -> dict[str, str]:
        from policyport.frontends.onnx.reading import facts

        return facts(path)

    def load(self, thing: Any, options: Options) -> LoadedPolicy | LoadedGraph:
        from policyport.frontends.onnx.reading import read_model
        from policyport.sources.onnx_file.own import carried_manifest, describe_own
        from policyport.sources.onnx_file.policy import describe_file

        origin = str(thing) if isinstance(thing, Path) else "The model"
        model = read_model(thing, origin)
        if manifest := carried_manifest(model, origin):
            return describe_own(model, manifest, origin, options)
        return describe_file(model, origin, options)
