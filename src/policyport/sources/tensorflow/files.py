"""Telling TensorFlow's kinds of file and object apart, and reading them, which alone imports it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.manifest import Provenance
from policyport.environments.classes import comes_from
from policyport.extras import require
from policyport.files.reading import head, open_archive, parse_json, read_json, zip_members
from policyport.runtime.silence import native_silence
from policyport.sources.base import versions

_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_KERAS_MEMBERS = {"config.json", "metadata.json"}
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SAVE_POLICY = (
    "Where tf-agents is installed, run `from tf_agents.policies import PolicySaver` and "
    "`PolicySaver(agent.policy).save('policy')`, and pass that folder."
)
# Older releases of Keras run or load these even in safe mode.
_RUNS_CODE = re.compile(r"'(__lambda__|TFSMLayer|TorchModuleWrapper)'|'function_type': '(lambda)'")
_BUILD_IT = "Load it in a function, with its own classes, and pass that: policyport export file.py:load_model"


def is_tensorflows(source: Any) -> bool:
    if not isinstance(source, Path):
        # On its PyTorch backend, a Keras model is a torch.nn.Module.
        return comes_from(source, "tensorflow", "keras", "tf_keras") and not comes_from(source, "torch")
    tests = (_saved_model_folder, _is_keras, _is_checkpoint, _models_within, _is_zipped_model)
    return any(test(source) for test in tests)


def _saved_model_folder(source: Any) -> Path | None:
    if not isinstance(source, Path):
        return None
    if source.name in _GRAPH_FILES and source.is_file():
        return source.parent
    return source if any((source / name).exists() for name in _GRAPH_FILES) else None


def read_saved_model(source: Any) -> Any:
    """Parse the graph of a SavedModel, none of which runs. Anything else gives None."""
    if (folder := _saved_model_folder(source)) is None:
        return None
    with native_silence():
        require("tensorflow", "tf")
        from policyport.frontends.tensorflow.saved_model import SavedModel

    return SavedModel.read(folder)


def facts(saved: Any, kind: str, signatures: Iterable[str]) -> dict[str, str]:
    found = {
        "holds": kind,
        "saved with": f"TensorFlow {saved.meta.meta_info_def.tensorflow_version}",
        "signatures": ", ".join(saved.signatures),
    }
    for signature in signatures:
        for side, ports in (("takes", saved.inputs(signature)), ("gives", saved.outputs(signature))):
            found[f"{signature} {side}"] = ", ".join(f"{key} {x.dtype} {x.shape}" for key, x in ports.items())
    return found


def provenance(framework: str, algorithm: str, saved: Any = None) -> Provenance:
    found = versions("tensorflow", "tensorflow-cpu", "tf2onnx", *(["keras"] if framework == "keras" else []))
    if saved:
        found["saved with tensorflow"] = saved.meta.meta_info_def.tensorflow_version
    return Provenance(framework, algorithm, versions=found)


def _is_hdf5(path: Path) -> bool:
    return path.is_file() and head(path).startswith(_HDF5)


def refuse_unusable(source: Any) -> None:
    """Say what to pass in place of something that is TensorFlow's, but no policy."""
    if comes_from(source, "tf_agents"):
        raise InputError(f"A live {type(source).__name__} of TF-Agents must be saved first. {_SAVE_POLICY}")
    if hasattr(source, "signatures") and not callable(source):
        raise InputError("This is a loaded SavedModel. Pass the path of its folder instead.")
    if not isinstance(source, Path) or _saved_model_folder(source) or _is_keras(source):
        return
    if _is_zipped_model(source):
        raise InputError(f"{source} is a zipped SavedModel or policy folder. Unzip it, and pass the folder.")
    if inside := _models_within(source):
        choices = ", ".join(map(str, inside[:8]))
        raise InputError(f"{source} is not a policy folder itself, but holds some. Pass one of: {choices}")
    if (source / "policy_specs.pbtxt").exists():
        raise InputError(
            f"{source} is missing saved_model.pb, the policy's graph. Copy the whole folder again."
        )
    raise InputError(
        f"{source} is a training checkpoint: it holds the values of variables, but no graph that acts with "
        f"them. Restore it into its agent or model, and save that. {_SAVE_POLICY} For Keras, use "
        "model.save('policy.keras')."
    )


def _is_keras(path: Path) -> bool:
    names = {child.name for child in path.iterdir()} if path.is_dir() else set(zip_members(path))
    has_weights = any(name.startswith("model.weights") for name in names)
    return _is_hdf5(path) or (has_weights and names >= _KERAS_MEMBERS)


def _is_zipped_model(path: Path) -> bool:
    return any(name.rpartition("/")[2] in _GRAPH_FILES for name in zip_members(path))


def _is_checkpoint(path: Path) -> bool:
    if path.is_file():
        prefix = path.name.removesuffix(".index").partition(".data-")[0]
        return _has_shards(path.parent, None if path.name == "checkpoint" else prefix)
    folders = (path, *filter(Path.is_dir, path.iterdir()))
    return (path / "policy_specs.pbtxt").exists() or any(_has_shards(folder, None) for folder in folders)


def _has_shards(folder: Path, prefix: str | None) -> bool:
    return any(prefix in (None, file.name.partition(".data-")[0]) for file in folder.glob("*.data-*-of-*"))


def _models_within(path: Path) -> list[Path]:
    patterns = ("*/saved_model.pb", "*/*/saved_model.pb")
    return sorted(file.parent for pattern in patterns for file in path.glob(pattern)) if path.is_dir() else []


def load_keras(path: Path, trust: bool) -> Any:
    """Load a .keras file, its unzipped folder, or an .h5 file. Only `trust` lets code in it run."""
    code = {name for found in _RUNS_CODE.findall(repr(_keras_config(path))) for name in found if name}
    if code and not trust:
        kinds = ", ".join(sorted({"Lambda" if "lambda" in name else name for name in code}))
        raise InputError(
            f"{path} holds layers that run code from the file: {kinds}. Pass --trust if you trust its author."
        )
    keras = require("keras", "tf")
    if keras.backend.backend() != "tensorflow":
        raise InputError(f"Keras is set to run on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    with as_input_error(f"Keras cannot load {path}", _BUILD_IT):
        return keras.saving.load_model(str(path), compile=False, safe_mode=not trust)


def _keras_config(path: Path) -> Any:
    if path.is_dir():
        return read_json(path / "config.json")
    with as_input_error(f"{path} is truncated or damaged", "Copy or download it again."):
        if _is_hdf5(path):
            with require("h5py", "tf").File(path, "r") as file:
                text = file.attrs.get("model_config")
        else:
            with open_archive(path) as archive:
                text = archive.read("config.json")
    if text is None:
        raise InputError(
            f"{path} holds only weights, which do not say what network they belong to. Build the model and "
            "call its load_weights in a function, and pass that: policyport export file.py:load_model"
        )
    return parse_json(text, f"The model's description in {path}")
