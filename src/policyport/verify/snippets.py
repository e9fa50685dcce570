"""Code that calls each target of a bundle, to be run in the bundle's folder."""

from __future__ import annotations

from policyport.spec.manifest import Manifest
from policyport.spec.signature import DYNAMIC, Role, Signature, TensorSpec

_ENGINES = {
    "onnx": (
        "import onnxruntime",
        'session = onnxruntime.InferenceSession("policy.onnx")\n'
        "names = [output.name for output in session.get_outputs()]",
        "dict(zip(names, session.run(None, inputs)))",
    ),
    "tflite": (
        "from ai_edge_litert.interpreter import Interpreter",
        'run = Interpreter("policy.tflite").get_signature_runner("serving_default")',
        "run(**inputs)",
    ),
    "savedmodel": (
        "import tensorflow as tf",
        'model = tf.saved_model.load("saved_model")',
        'model.signatures["serving_default"](**inputs)',
    ),
}


def snippets(manifest: Manifest) -> dict[str, str]:
    """By title."""
    return {
        target: _c(manifest)
        if target == "c"
        else _python(manifest.signature, info.batch or 1, *_ENGINES[target])
        for target, info in manifest.targets.items()
        if target == "c" or target in _ENGINES
    }


def _python(signature: Signature, rows: int, imports: str, opening: str, call: str) -> str:
    lines = ["import numpy as np", imports, "", opening, "inputs = {"]
    lines += [f"    {spec.name!r}: {_placeholder(spec, rows)}" for spec in signature.inputs]
    lines += ["}", f"outputs = {call}"]
    lines += [f"inputs[{before.name!r}] = outputs[{after.name!r}]" for before, after in signature.state_pairs]
    lines += [f"print(outputs[{spec.name!r}])" for spec in signature.step_outputs]
    return "\n".join(lines)


def _placeholder(spec: TensorSpec, rows: int) -> str:
    shape = (rows, *(1 if length == DYNAMIC else length for length in spec.shape))
    if spec.noise:
        draw = "random" if spec.noise == "uniform" else "standard_normal"
        return f"np.random.default_rng().{draw}({shape}, {spec.dtype!r}),"
    remark = "  # zeros start an episode" if spec.role is Role.STATE else ""
    return f"np.{'ones' if spec.mask_groups else 'zeros'}({shape}, {spec.dtype!r}),{remark}"


def _c(manifest: Manifest) -> str:
    prefix = manifest.targets["c"].settings.get("prefix", "policy")
    return f"""/* cc -O2 -march=native main.c c/policy.c -lm */
#include "c/policy.h"

int main(void) {{
    static {prefix}_inputs in;    /* fill in the observation */
    static {prefix}_state state;  /* zeros start an episode */
    static {prefix}_outputs out;
    {prefix}_act(&in, &state, &out);
    return 0;
}}"""
