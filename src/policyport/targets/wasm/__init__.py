"""WebAssembly, compiled from what the C target writes, with the JavaScript that calls it."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from policyport.contract.manifest import FORMAT_VERSION, METADATA_KEY, Manifest, TargetInfo
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import Constant, Dict, Leaf, Space, Tuple, leaves
from policyport.contract.targets import WASM, C
from policyport.graph.program import Program
from policyport.targets import c
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.c.checks import Checks
from policyport.targets.wasm.compiler import compile_module
from policyport.templating import render

_PREFIX = "policy"  # as templates/module.c spells it
_ARRAYS = {"float32": "Float32Array", "int32": "Int32Array", "uint8": "Uint8Array", "bool": "Uint8Array"}


def write(policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    with tempfile.TemporaryDirectory(prefix="policyport-") as scratch:
        info = c.write(policy, Path(scratch), replace(options, prefix=_PREFIX))
        source = render(__package__, "module.c", is_policy=True, is_checked=True)
        module = compile_module(source, Path(scratch) / C.path)
    info = replace(info, settings={key: x for key, x in info.settings.items() if key != "prefix"})
    manifest = json.dumps(json.loads(policy.manifest.embedded(WASM.name, info)), separators=(",", ":"))
    files = {
        "policy.wasm": module + _custom_section(METADATA_KEY, manifest),
        "policy.mjs": render(__package__, "policy.mjs", format_version=FORMAT_VERSION).encode(),
        "policy.d.mts": render(__package__, "policy.d.mts", **_typescript_types(policy.manifest)).encode(),
        "index.html": render(__package__, "index.html").encode(),
    }
    (folder / WASM.path).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / WASM.path / name).write_bytes(content)
    return info


def size(folder: Path) -> int:
    return (folder / WASM.path / "policy.wasm").stat().st_size


def write_program(program: Program, folder: Path, name: str, checks: Checks | None = None) -> None:
    """Write `name`.wasm, and `name`.wasm.json, which lists its structs."""
    with tempfile.TemporaryDirectory(prefix="policyport-") as scratch:
        c.write_program(program, Path(scratch), _PREFIX, checks=checks)
        source = render(__package__, "module.c", is_policy=False, is_checked=checks is not None)
        module = compile_module(source, Path(scratch))
        layout = (Path(scratch) / f"{_PREFIX}.json").read_bytes()
    (folder / f"{name}.wasm").write_bytes(module)
    (folder / f"{name}.wasm.json").write_bytes(layout)


def _custom_section(name: str, text: str) -> bytes:
    return b"\0" + _with_length(_with_length(name.encode()) + text.encode())


def _with_length(data: bytes) -> bytes:
    """Put the length before `data`, in LEB128 padded to five bytes."""
    *low, high = (len(data) >> shift & 0x7F for shift in range(0, 35, 7))
    return bytes([*(0x80 | bits for bits in low), high]) + data


def _typescript_types(manifest: Manifest) -> dict[str, object]:
    """Return the fields of templates/policy.d.mts."""
    having = manifest.signature.having
    outputs = {spec.name: _returned(spec) for spec in having(Role.EXTRA)}
    outputs |= dict.fromkeys(manifest.constant_outputs, "unknown")
    return {
        "observation": _nested(manifest.observation_space, _given),
        "action": _nested(manifest.action_space, _returned),
        "outputs": {json.dumps(name): kind for name, kind in ({"action": "Action"} | outputs).items()},
        "is_masked": bool(having(Role.ACTION_MASK)),
    }


def _given(leaf: Leaf) -> str:
    return f"Numbers /* {leaf.dtype} {list(leaf.shape)} */" if leaf.shape else "Scalar"


def _returned(tensor: Leaf | TensorSpec) -> str:
    return f"{_ARRAYS[tensor.dtype]} /* {list(tensor.shape)} */" if tensor.shape else "number"


def _nested(space: Space, leaf_type: Callable[[Leaf], str]) -> str:
    if isinstance(space, Dict):
        members = (
            f"{json.dumps(key)}{'' if leaves(part) else '?'}: {_nested(part, leaf_type)}"
            for key, part in space.spaces.items()
        )
        return f"{{ {'; '.join(members)} }}"
    if isinstance(space, Tuple):
        return f"readonly [{', '.join(_nested(part, leaf_type) for part in space.spaces)}]"
    return "unknown" if isinstance(space, Constant) else leaf_type(space)
