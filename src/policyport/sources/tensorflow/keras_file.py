"""Loading a .keras file, its unzipped folder, or an .h5 file, without running code that it holds."""

import re
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError, as_input_error
from policyport.extras import require
from policyport.files.reading import open_archive, parse_json, read_json
from policyport.sources.tensorflow.files import is_hdf5

# Older releases of Keras run or load these even in safe mode.
_RUNS_CODE = re.compile(r"'(__lambda__|TFSMLayer|TorchModuleWrapper)'|'function_type': '(lambda)'")
_BUILD_IT = "Load it in a function, with its own classes, and pass that: policyport export file.py:load_model"


def load(path: Path, trust: bool) -> Any:
    code = {name for found in _RUNS_CODE.findall(repr(_config(path))) for name in found if name}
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


def _config(path: Path) -> Any:
    if path.is_dir():
        return read_json(path / "config.json")
    with as_input_error(f"{path} is truncated or damaged", "Copy or download it again."):
        if is_hdf5(path):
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
