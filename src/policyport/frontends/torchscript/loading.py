"""Load private copies of a TorchScript module, on the CPU and in eval mode, and reach their attributes."""

import io
import re
from dataclasses import dataclass
from typing import Any

import torch

from policyport.contract.errors import InputError, as_input_error
from policyport.frontends.pytorch.copies import has_half_precision

_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")


@dataclass(frozen=True)
class Saved:
    data: bytes
    origin: str

    def load(self) -> torch.jit.ScriptModule:
        fix = "Copy it again, or save it with this PyTorch, using no ops from extensions."
        with as_input_error(f"{self.origin} cannot be loaded as TorchScript", fix):
            module = torch.jit.load(io.BytesIO(self.data), map_location="cpu").eval()
        if not module._c._has_method("forward"):
            methods = ", ".join(module._c._method_names()) or "none"
            raise InputError(
                f"{self.origin} has no forward method, only: {methods}. "
                "Save a module whose forward takes the observation and returns the action."
            )
        for name, value in attributes(module).items():
            if isinstance(value, (str, torch.device)) and _ACCELERATOR.fullmatch(str(value)):
                set_attribute(module, name, type(value)("cpu"))
        return module.float() if has_half_precision(module) else module


def attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """Collect every parameter, buffer and plain attribute of `module` and its parts, by dotted name."""
    return {
        f"{prefix}.{name}".removeprefix("."): part._c.getattr(name)
        for prefix, part in module.named_modules()
        for name in sorted(part._concrete_type.get_attributes())
    }


def set_attribute(module: torch.jit.ScriptModule, name: str, value: Any) -> None:
    *owners, last = name.split(".")
    part = module._c
    for owner in owners:
        part = part.getattr(owner)
    part.setattr(last, value)
