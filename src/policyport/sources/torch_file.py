"""A file from torch.save, which leads to a source only if it holds a whole pickled policy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.extras import require
from policyport.files.reading import head, is_safetensors, zip_members
from policyport.sources.base import Options
from policyport.steps.normalizer_files import tianshou_statistics_beside

BARE_WEIGHTS = (
    "holds only weights (a state dict), which do not say what network or policy they belong to. "
    "Build the policy in a function and pass both: policyport export file.py:make_policy --weights"
)
_IF_CLEANRL = "(if one of CleanRL's scripts saved it, end its name with .cleanrl_model instead)"


def match(source: Any) -> bool:
    if not isinstance(source, Path) or not source.is_file():
        return False
    is_archive = any(name.endswith("/data.pkl") for name in zip_members(source))
    return is_archive or head(source).startswith(b"\x80") or is_safetensors(source)


def describe(path: Path) -> dict[str, str]:
    loaded = load(path, trust=False)
    from policyport.sources.torch_weights import state_dicts

    shapes = {name: str(tuple(x.shape)) for weights in state_dicts(loaded) for name, x in weights.items()}
    return {
        "kind": "a PyTorch file",
        "holds": "weights only: pass it as --weights, with the policy as file.py:name",
        **shapes,
    }


def unpickle(path: Path, options: Options) -> tuple[Any, Options]:
    """Return the policy in the file, and `options` with any normaliser that was saved beside it."""
    loaded = load(path, options.trust)
    if isinstance(loaded, (dict, list, tuple)):
        raise InputError(f"{path} {BARE_WEIGHTS} {path} {_IF_CLEANRL}")
    if options.normalizer is None:
        options = replace(options, normalizer=tianshou_statistics_beside(path))
    return loaded, options


def load(path: Path, trust: bool) -> Any:
    require("torch", "torch")
    from policyport.sources.torch_weights import load_file

    return load_file(path, trust)
