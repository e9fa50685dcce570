"""Where things lie in a checkpoint of RLlib, and reading them as plain data."""

import base64
import io
import pickle
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.files.pickles import MAX_PICKLE_BYTES, Inert, check_bytecode, read_inert
from policyport.files.reading import check_file, read_json
from policyport.files.unpickling import revive
from policyport.frontends.patches import importable

CONSTRUCTOR, MODULE_STATE, POLICY_STATE = "class_and_ctor_args.pkl", "module_state.pkl", "policy_state.pkl"
_EARLIER_MODULE_STATE = "module_state.pt"  # the same plain pickle, in spite of its name
_FILES = (CONSTRUCTOR, MODULE_STATE, POLICY_STATE, "rllib_checkpoint.json", "algorithm_state.pkl")
# From a checkpoint's top to the folder of its modules, in an Algorithm, a LearnerGroup and an EnvRunner.
_MODULES = ("learner_group/learner/rl_module", "learner/rl_module", "rl_module")


def match(path: Path) -> bool:
    if path.name == _EARLIER_MODULE_STATE:  # a name that other projects give to files of torch.save
        return match(path.parent)
    return any((path / name).exists() for name in (*_FILES, _MODULES[0])) or path.name in _FILES


def weights_of(module: Path) -> Path:
    """Find the file that holds the weights in the folder of a module."""
    names = (MODULE_STATE, _EARLIER_MODULE_STATE)
    return next((module / name for name in names if (module / name).exists()), module / MODULE_STATE)


def is_policy(folder: Path) -> bool:
    return any(folder.glob("policy_state.*"))


def members(path: Path) -> dict[str, Path]:
    """Find the folder of each RLModule, or of each policy of the old stack, by its id."""
    top = (path if path.is_dir() else path.parent).resolve()
    holder = next((top / place for place in (*_MODULES, "policies") if (top / place).is_dir()), top)
    for folders in (sorted(holder.glob("*/")), [holder]):
        if found := {x.name: x for x in folders if is_policy(x) or any(x.glob("module_state.*"))}:
            return found
    raise InputError(
        f"{top} is part of an RLlib checkpoint, but holds no RLModule or policy. Pass the whole folder that "
        "the Algorithm saved, with its learner_group or policies."
    )


def top_of(module: Path) -> Path | None:
    """Find the checkpoint that the folder of a module lies in."""
    for place in _MODULES:
        for holder in (module, module.parent):
            if holder.match(place):
                return holder.parents[place.count("/")]
    return None


def describe(path: Path) -> dict[str, str]:
    found = members(path)
    first = next(iter(found.values()))
    facts = {"API stack": "old" if is_policy(first) else "new", "modules": ", ".join(found)}
    for file in (first / "metadata.json", first / "rllib_checkpoint.json"):
        if file.is_file() and isinstance(saved := read_json(file), dict):
            facts["saved by"] = f"Ray {saved.get('ray_version', 'of an unknown release')}"
    return facts


def reading(path: Path | str) -> Any:
    return as_input_error(
        f"{path} is damaged, or from a release of RLlib that is not read",
        "Copy it again, or load it in RLlib and pass the live object.",
    )


def read(file: Path) -> Any:
    """Give a pickle's content with its classes and functions inert."""
    if not file.exists() and any(file.parent.glob(f"{file.stem}.msg*")):
        raise InputError(
            f"{file.parent} was saved with msgpack, which is not read. Restore it in RLlib, and pass the "
            "live object or save it again without msgpack."
        )
    if not file.exists():
        raise InputError(
            f"{file} does not exist, so the checkpoint is incomplete, or from a release of RLlib that is "
            "not read. Copy its whole folder again, or restore it in RLlib and pass the live object."
        )
    check_file(file)
    with reading(file):
        return read_inert(file.read_bytes())


def read_trusted(file: Path) -> Any:
    check_bytecode(data := file.read_bytes(), str(file), None)
    fix = "Any class that it names must be importable."
    with as_input_error(f"{file} cannot be loaded", fix), importable(Path.cwd()):
        return pickle.loads(data)


def fields(value: Any) -> dict[str, Any]:
    """Return the fields of a config, which may be saved as a dict or as an object."""
    return dict(value.state or value.items if isinstance(value, Inert) else value or {})


def model_config(saved: Any, origin: str) -> dict[str, Any]:
    """Read a model's config without its initialisers, which may be functions and do not affect acting."""
    return revive({key: x for key, x in fields(saved).items() if "_initializer" not in key}, origin)


def array(saved: Any) -> np.ndarray:
    """Decode an array that RLlib wrote as text. Its own decoder would run a pickle in there."""
    if not isinstance(saved, str):
        return np.asarray(saved)
    data = zlib.decompressobj().decompress(base64.b64decode(saved), MAX_PICKLE_BYTES)
    return np.load(io.BytesIO(data), allow_pickle=False)
