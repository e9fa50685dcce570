"""One policy's observation, action and outputs, as TypeScript types."""

import json
from collections.abc import Callable

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import Constant, Dict, Leaf, Space, Tuple, leaves

_ARRAYS = {"float32": "Float32Array", "int32": "Int32Array", "uint8": "Uint8Array", "bool": "Uint8Array"}


def types(manifest: Manifest) -> dict[str, object]:
    """The fields of templates/policy.d.mts."""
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
