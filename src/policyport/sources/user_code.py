"""Objects that the user names as `file.py:name` or `module:name`. Naming one runs that code, as asked."""

import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from policyport.contract.errors import InputError, as_input_error
from policyport.files.reading import as_path
from policyport.frontends.holdings import holdings_of
from policyport.frontends.patches import importable

_REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")


def names_code(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None and not Path(text).exists()


def load_object(reference: str, may_act: bool = False) -> Any:
    """Return the named object or, if that is a function or class, what calling it returns.

    With `may_act`, a function that needs arguments is itself the policy, if it holds PyTorch's weights or
    JAX is in use.
    """
    location, _, name = reference.rpartition(":")
    is_file = location.endswith(".py")
    if is_file and not as_path(location).is_file():
        raise InputError(f"{location} does not exist. Check the path.")
    with importable(as_path(location).resolve().parent if is_file else Path.cwd()):
        with as_input_error(f"Importing {location} failed", "Make it importable without side effects."):
            module = _import_file(as_path(location)) if is_file else importlib.import_module(location)
        try:
            found = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            raise InputError(f"{location} defines no {name}. Check the name after the colon.") from None
        if not (inspect.isroutine(found) or inspect.isclass(found) or isinstance(found, functools.partial)):
            return found
        takes_observation = may_act and not inspect.isclass(found) and needed_arguments(found)
        if takes_observation and ("jax" in sys.modules or holdings_of(found).has_pytorch_weights):
            return found
        with as_input_error(f"Calling {reference} failed", "It must work with no arguments."):
            return found()


def needed_arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    positional = (x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))
    return [x.name for x in positional if x.default is x.empty]


def _import_file(path: Path) -> ModuleType:
    # Pickles name classes by module, so keep the file's own name where nothing else has it.
    name = path.stem if path.stem not in sys.modules else f"_policyport_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
