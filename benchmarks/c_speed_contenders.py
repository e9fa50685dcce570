"""The ways to run a bundle that c_speed.py compares. Each is a function that takes `count` steps."""

import ctypes
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from peer_files import PRECISIONS, write_peer_file

import policyport
from policyport import targets
from policyport.bundle.reading import open_bundle
from policyport.contract.signature import Role
from policyport.contract.trace import Trace
from policyport.graph import ops
from policyport.graph.lower import lower
from policyport.graph.program import PRODUCTS, Program, multiplications
from policyport.graph.to_onnx import to_onnx
from policyport.runtime.c.compiler import find_compiler
from policyport.runtime.c.library import Struct
from policyport.runtime.runners import open_policy
from policyport.runtime.silence import native_silence
from policyport.verification.replay import one_by_one, play_back

VARIED = 64  # observations, so that no branch predictor learns which inputs are zero
WARM_UP_STEPS = 25  # which fill a recurrent policy's memory, or a transformer's context
CALIBRATION_STEPS = 512
EMX_TIMEOUT_S = 30


def compile_library(output, *arguments):
    command = [*find_compiler(), "-O2", "-march=native", "-fPIC", "-shared", *map(str, arguments)]
    subprocess.run([*command, "-o", str(output), "-lm"], check=True, capture_output=True)
    return ctypes.CDLL(str(output))


def pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


class Timer:
    """c_speed_timer.c."""

    def __init__(self, folder):
        kernels = Path(targets.__file__).parent / "c" / "kernels"
        self.library = compile_library(
            folder / "timer.so", "-I", kernels, Path(__file__).with_name("c_speed_timer.c")
        )

    def steps(self, function, inputs, state, outputs):
        sizes = ctypes.c_size_t(inputs.itemsize), ctypes.c_size_t(len(inputs))
        arguments = function, pointer(inputs), *sizes, pointer(state), pointer(outputs)
        return lambda count: self.library.run_steps(*arguments, ctypes.c_size_t(count))

    def multiplying(self, products, precision):
        name = {"float32": "multiply", "float16": "multiply_halves", "int8": "multiply_bytes"}[precision]
        multiply = getattr(self.library, name)
        rounds = products // self.library.multiplications_per_count() // (4 if precision == "int8" else 1)
        return lambda count: multiply(ctypes.c_size_t(count * rounds), ctypes.c_float(1e-3))

    def reading(self, floats):
        data, size = pointer(np.ones(floats + 1024, np.float32)), ctypes.c_size_t(floats)
        return lambda count: self.library.stream(data, size, ctypes.c_size_t(count), floats > 8192)


def repeated(function, arguments):
    """Calls from Python, on one argument after another."""

    def run(count):
        for argument in itertools.islice(itertools.cycle(arguments), count):
            function(argument)

    return run


def _onnxruntime(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: session.run(names, feed)


def _litert(file):
    """Sets the inputs and invokes."""
    with native_silence():
        interpreter = Interpreter(model_content=file.read_bytes(), num_threads=1)
        interpreter.allocate_tensors()
    details = interpreter.get_signature_runner().get_input_details()

    def step(feed):
        for tensor, detail in details.items():
            interpreter.set_tensor(detail["index"], feed[tensor])
        interpreter.invoke()

    return step


class Contenders:
    """Everything that runs one bundle on `rows` rows at a time."""

    def __init__(self, folder, timer, rows=1):
        self.folder, self.timer, self.rows = folder, timer, rows
        with open_bundle(folder) as bundle:
            self.manifest, self.signature = bundle.manifest, bundle.manifest.signature
        self.master = open_policy("onnx", folder, self.manifest)
        self.arrays = self._varied_inputs()
        starts = range(0, max(VARIED, rows), rows)
        self.feeds = [{name: x[at : at + rows] for name, x in self.arrays.items()} for at in starts]
        self.program = lower(ir.load(folder / "policy.onnx"), rows)

    def _draw(self, rng, rows):
        arrays = {}
        for spec in self.signature.step_inputs:
            shape = (rows, *spec.shape)
            drawn = rng.integers(0, 256, shape) if spec.dtype == "uint8" else rng.standard_normal(shape)
            arrays[spec.name] = drawn.astype(spec.dtype)
        return arrays

    def _varied_inputs(self):
        rng, rows = np.random.default_rng(0), max(VARIED, self.rows)
        arrays = self.signature.initial_state(rows)
        for _ in range(WARM_UP_STEPS if arrays else 1):
            arrays |= self._draw(rng, rows)
            outputs = self.master(arrays) if self.signature.state_pairs else {}
            arrays |= {before.name: outputs[after.name] for before, after in self.signature.state_pairs}
        return arrays

    def _structs(self, specs):
        struct = Struct((spec.name, spec.dtype, spec.shape) for spec in specs)
        structs = np.zeros(max(VARIED, self.rows), struct.dtype)
        for name in self.arrays.keys() & set(struct.names):
            structs[name] = self.arrays[name]
        return structs

    def in_precision(self, precision):
        """The bundle in `precision`, calibrated on observations like those that it is timed on."""
        out, file = self.folder / precision, self.folder / "varied.npz"
        if not out.exists():
            inputs = self._draw(np.random.default_rng(1), CALIBRATION_STEPS)
            steps = Trace(inputs, np.arange(CALIBRATION_STEPS) % VARIED == 0)
            actions = play_back(self.master, self.manifest, steps, one_by_one(steps))["action"]
            np.savez(file, **inputs, episode_start=steps.episode_start, action=actions)
            policyport.export(self.folder, out, precision=precision, trace=file, max_error=0.5)
        return out

    def ours(self, precision=None):
        folder = self.in_precision(precision) if precision else self.folder
        library = compile_library(folder / "policy.so", folder / "c" / "policy.c")
        sides = self.signature.step_inputs, self.signature.having(Role.STATE), self.signature.step_outputs
        structs = [self._structs(side) for side in sides]
        if self.rows == 1:
            return self.timer.steps(library.policy_act, *structs)
        arguments = *map(pointer, structs), ctypes.c_size_t(self.rows), pointer(np.empty(2**24, np.uint8))
        return repeated(lambda _: library.policy_act_batch(*arguments), [None])

    def python_act(self):
        policy = policyport.load(self.folder, target="c")
        if self.signature.having(Role.REWARD):
            policy.reset(target_return=1000)
            return repeated(lambda obs: policy.act(obs, reward=1.0), list(self.arrays["obs"]))
        return repeated(policy.act, list(self.arrays["obs"]))

    def _empty_program(self):
        """The same inputs and as many outputs, with nothing to compute."""
        first = ops.reshape(next(iter(self.program.inputs.values())), [-1])
        return Program(
            self.program.inputs,
            dict.fromkeys(self.program.outputs, ops.split(first, [1, first.size - 1], 0)[0]),
        )

    def peer(self, target, variant):
        """Calls on the policy in a precision, or on an "empty" model, whose time is taken off the others."""
        if variant in PRECISIONS:
            file = write_peer_file(target, variant, self.program, self.folder)
        elif (target, variant) == ("onnx", "float32"):
            file = self.folder / "policy.onnx"
        else:
            program = self._empty_program() if variant == "empty" else self.program
            targets.write_program(target, program, self.folder, variant)
            file = self.folder / f"{variant}.{target}"
        return repeated((_onnxruntime if target == "onnx" else _litert)(file), self.feeds)

    def emx(self):
        """None if emx-onnx-cgen is not installed, or does not finish with this policy."""
        tool = shutil.which("emx-onnx-cgen", path=Path(sys.executable).parent)
        if tool is None:
            return None
        onnx.save(ir.to_proto(to_onnx(self.program)), self.folder / "emx.onnx")
        options = ["--model-name", "model", "--large-temp-threshold", "0", "--large-weight-threshold", "0"]
        try:
            command = [tool, "compile", *options, "emx.onnx", "emx.c"]
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True, timeout=EMX_TIMEOUT_S)
        except subprocess.SubprocessError:
            return None
        inputs, outputs = self._structs(self.signature.inputs), self._structs(self.signature.outputs)
        arguments = [
            f"(void *)({side} + {offset})"
            for side, structs in (("in", inputs), ("out", outputs))
            for _, offset in structs.dtype.fields.values()
        ]
        step = f"void step(char *in, void *state, char *out) {{ model({', '.join(arguments)}); }}"
        (self.folder / "emx_step.c").write_text(f'#include "emx.c"\n{step}\n')
        library = compile_library(self.folder / "emx.so", "-O3", self.folder / "emx_step.c")
        return self.timer.steps(library.step, inputs, outputs, outputs)

    def limits(self, precision):
        """Doing the program's multiplications and nothing else; and reading its weights and nothing else."""
        products = [node for node in self.program.nodes if node.op in PRODUCTS]
        weights = {node.inputs[1] for node in products if node.inputs[1].const is not None}
        floats = sum(b.size for b in weights) * np.dtype(precision).itemsize // 4
        count, reading = sum(map(multiplications, products)), self.timer.reading(floats)
        if precision == "float16" and count > 2 * sum(b.size for b in weights):
            precision = "float32"  # a weight that many rows share is widened once for all of them
        return self.timer.multiplying(count, precision), reading
