"""Reading PyTorch files without running their code, and putting weights into a network."""

import pickle
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from policyport.contract.errors import InputError, as_input_error, first_line
from policyport.extras import require
from policyport.files.pickles import MAX_PICKLE_BYTES, read_inert
from policyport.files.reading import check_file, head, is_safetensors, zip_members
from policyport.frontends.patches import importable
from policyport.frontends.pytorch.quantised import refuse_quantised_weights

Weights = dict[str, torch.Tensor]

AS_TRAINED = "Build it as it was built for training."
_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|module)\.")  # of torch.compile and DataParallel


def load_file(path: Path, trust: bool) -> Any:
    """Load what torch.save or safetensors wrote. Only with `trust` may it be more than plain data."""
    check_file(path)
    if path.suffix == ".safetensors" or is_safetensors(path):
        read = require("safetensors.torch", "torch").load_file
        with as_input_error(f"{path} is truncated or damaged", "Copy or download it again."):
            return read(path)
    is_plain = not zip_members(path) and _is_plain_pickle(path)  # which applies the limits on archives
    if is_plain and not trust:
        raise InputError(
            f"{path} is a whole pickle that torch.save did not write, and could run code when loaded. If it "
            "holds a policy or its weights, and you trust where it came from, pass --trust."
        )
    with path.open("rb") as file, importable(Path.cwd(), path.resolve().parent):
        if not is_plain:
            return load_stream(file, str(path), trust)
        with as_input_error(f"{path} cannot be loaded", "Any class that it names must be importable."):
            return pickle.load(file)


def _is_plain_pickle(path: Path) -> bool:
    """Tell a plain pickle from the older format of torch.save, whose first pickle is a magic number."""
    if head(path).startswith(b"\x80") and path.stat().st_size <= MAX_PICKLE_BYTES:
        with suppress(Exception):
            return bool(read_inert(path.read_bytes()) != torch.serialization.MAGIC_NUMBER)
    return False


def load_stream(file: IO[bytes], origin: str, trust: bool) -> Any:
    if trust:
        with as_input_error(f"{origin} cannot be loaded", "Any class that it names must be importable."):
            return torch.load(file, map_location="cpu", weights_only=False)
    try:
        with torch.serialization.safe_globals(_numpy_globals()):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if wanted:
            raise InputError(
                f"{origin} is a pickle that would run code when loaded: it names {wanted[1]}. If you trust "
                "where it came from, pass --trust. Otherwise ask for its state dict."
            ) from None
        reason = "it is no PyTorch file" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise InputError(
            f"{origin} is truncated, damaged or not a checkpoint ({reason}). Copy or download it again."
        ) from error


def _numpy_globals() -> list[Any]:
    """List what unpickles numpy 1's and 2's arrays and numbers, which checkpoints often hold."""
    builders = [np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    return [np.ndarray, np.dtype, *dtypes, *((f, f"{m}.{f.__name__}") for f in builders for m in modules)]  # type: ignore[union-attr]


def state_dicts(loaded: Any, depth: int = 0) -> list[Weights]:
    """Find every state dict in a checkpoint, which may keep them under keys such as "model"."""
    if isinstance(loaded, torch.nn.Module):
        return [dict(loaded.state_dict())]
    if not isinstance(loaded, Mapping) or depth > 2:
        return []
    own = {key: x for key, x in loaded.items() if isinstance(key, str) and torch.is_tensor(x)}
    refuse_quantised_weights(loaded)
    nested = [found for value in loaded.values() for found in state_dicts(value, depth + 1)]
    return [own, *nested] if own else nested


def without_wrappers(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def assign(
    needed: Mapping[str, torch.Tensor],
    candidates: list[Weights],
    origin: str,
    spellings: Callable[[str], list[str]] = lambda name: [name],
    spare: Mapping[str, torch.Tensor] | None = None,
) -> set[str]:
    """Fill each needed tensor from the one candidate that has them all, and return its unused names.

    `spellings` gives the names under which a checkpoint may hold a tensor, the likeliest first. `spare` are
    those that, by their names, only training uses: the checkpoint need not have them.
    """
    plain = [{without_wrappers(name): value for name, value in found.items()} for found in candidates] or [{}]
    spelled = [(name, key) for name in needed for key in reversed(spellings(without_wrappers(name)))]
    matches = [(found, {name: key for name, key in spelled if key in found}) for found in plain]
    found, keys = max(matches, key=lambda match: len(match[1]))
    if missing := [name for name in needed if name not in keys]:
        raise InputError(
            f"{origin} lacks weights that acting uses: {some(missing)}. It holds {some(list(found))}. "
            "Build the policy as it was built for training."
        )
    rivals = [(other, at) for other, at in matches if len(at) == len(keys) and other is not found]
    if any(not torch.equal(found[keys[name]], other[at[name]]) for other, at in rivals for name in keys):
        raise InputError(f"{origin} holds several state dicts that fit. Save the one to export by itself.")
    for name, key in keys.items():
        if is_lazy(needed[name]):
            needed[name].materialize(found[key].shape)
    if unfit := [
        f"{name} is {tuple(found[key].shape)} there and {tuple(needed[name].shape)} here"
        for name, key in keys.items()
        if found[key].shape != needed[name].shape
    ]:
        raise InputError(f"{origin} does not fit this network: {some(unfit)}. {AS_TRAINED}")
    with torch.no_grad():
        # First, since a critic may share layers with the actor.
        _fill_spare({name: x for name, x in (spare or {}).items() if not is_lazy(x)}, found)
        for name, key in keys.items():
            needed[name].copy_(found[key])
    return set(found) - set(keys.values())


def _fill_spare(spare: Mapping[str, torch.Tensor], found: Weights) -> None:
    """Fill each with its trained value, or else with NaN, so that no export survives if acting uses it."""
    for tensor in spare.values():
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
    for name, tensor in spare.items():
        saved = found.get(without_wrappers(name))
        if saved is not None and saved.shape == tensor.shape:
            tensor.copy_(saved)


def refuse_unused(names: Collection[str], origin: str) -> None:
    """Refuse left-over weights, which mean that the network lacks a layer that the trained one had."""
    if names:
        unused = some(sorted(names))
        raise InputError(f"{origin} holds weights that this network has no place for: {unused}. {AS_TRAINED}")


def some(items: list[str], most: int = 6) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "no weights"
