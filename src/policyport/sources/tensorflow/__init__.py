"""TF-Agents policy folders, SavedModels and Keras models."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.tensorflow import kinds
from policyport.spec.extras import require
from policyport.spec.quiet import native_silence

if TYPE_CHECKING:
    from policyport.sources.tensorflow.saved_model import SavedModel

NAME = "a TensorFlow model"
OPTIONS = ("example", "head", "sample")

recognises = kinds.recognises


def describe(path: Path) -> dict[str, str]:
    kinds.refuse_unusable(path)
    folder = kinds.saved_model_folder(path)
    if folder is None:
        return {"holds": "a Keras model"}
    with native_silence():
        saved = _read(folder)
    facts = {
        "holds": "a TF-Agents policy" if _is_agent(saved) else "a SavedModel",
        "saved with": f"TensorFlow {saved.meta.meta_info_def.tensorflow_version}",
        "signatures": ", ".join(saved.signatures),
    }
    for signature in ["action"] if _is_agent(saved) else saved.signatures:
        for side, ports in (("takes", saved.inputs(signature)), ("gives", saved.outputs(signature))):
            facts[f"{signature} {side}"] = ", ".join(f"{key} {x.dtype} {x.shape}" for key, x in ports.items())
    return facts


def capture(source: Any, options: SourceOptions) -> Captured:
    kinds.refuse_unusable(source)
    with native_silence():
        require("tensorflow", "tf")
        from policyport.sources.tensorflow import agents, keras_file, networks

        folder = kinds.saved_model_folder(source)
        if folder is None:
            model = keras_file.load(source, options.trust) if isinstance(source, Path) else source
            return networks.capture_model(model, options)
        saved = _read(folder)
        if not _is_agent(saved):
            return networks.capture_saved_model(saved, options)
        options.refuse_others(("sample",), "a TF-Agents policy")
        return agents.capture_agent(saved, options)


def _read(folder: Path) -> SavedModel:
    require("tensorflow", "tf")
    from policyport.sources.tensorflow.saved_model import SavedModel

    return SavedModel.read(folder)


def _is_agent(saved: SavedModel) -> bool:
    return {"action", "get_initial_state"} <= set(saved.signatures)
