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

import policyport
from policyport import targets
from policyport.bundle.reading import open_bundle
from policyport.contract.signature import Role
from policyport.graph import ops
from policyport.graph.lower import lower
from policyport.graph.program import Program
from policyport.graph.to_onnx import to_onnx
from policyport.runtime.c.compiler import find_compiler
from policyport.runtime.c.library import Struct
from policyport.runtime.runners import open_policy
from policyport.runtime.silence import native_silence

VARIED = 64  # observations, so that no branch predictor learns which inputs are zero
WARM_UP_STEPS = 25  # which fill a recurrent policy's memory, or a transformer's context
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

    def multiplying(self, multiplications):
        rounds = multiplications // self.library.multiplications_per_count()
        return lambda count: self.library.multiply(ctypes.c_size_t(count * rounds), ctypes.c_float(1e-3))

    def reading(self, floats):
        data, size = pointer(np.ones(floats + 1024, np.float32)), ctypes.c_size_t(floats)
        return lambda count: self.library.stream(data, size, ctypes.c_size_t(count), floats > 8192)


def repeated(function, arguments):
    """Calls from Python, on one argument after another."""

    def run(count):
        for argument in itertools.islice(itertools.cycle(arguments), count):
            function(argument)

    return run


class Contenders:
    """Everything that runs one bundle on `rows` rows at a time."""

    def __init__(self, folder, timer, rows=1):
        self.folder, self.timer, self.rows = folder, timer, rows
        with open_bundle(folder) as bundle:
            self.signature = bundle.manifest.signature
            self.arrays = self._varied_inputs(open_policy("onnx", folder, bundle.manifest))
        starts = range(0, max(VARIED, rows), rows)
        self.feeds = [{name: x[at : at + rows] for name, x in self.arrays.items()} for at in starts]
        self.program = lower(ir.load(folder / "policy.onnx"), rows)

    def _varied_inputs(self, run):
        rng, rows = np.random.default_rng(0), max(VARIED, self.rows)
        arrays = self.signature.initial_state(rows)
        for _ in range(WARM_UP_STEPS if arrays else 1):
            for spec in self.signature.step_inputs:
                shape = (rows, *spec.shape)
                drawn = rng.integers(0, 256, shape) if spec.dtype == "uint8" else rng.standard_normal(shape)
                arrays[spec.name] = drawn.astype(spec.dtype)
            outputs = run(arrays) if self.signature.state_pairs else {}
            arrays |= {before.name: outputs[after.name] for before, after in self.signature.state_pairs}
        return arrays

    def _structs(self, specs):
        struct = Struct((spec.name, spec.dtype, spec.shape) for spec in specs)
        structs = np.zeros(max(VARIED, self.rows), struct.dtype)
        for name in self.arrays.keys() & set(struct.names):
            structs[name] = self.arrays[name]
        return structs

    def ours(self):
        library = compile_library(self.folder / "policy.so", self.folder / "c" / "policy.c")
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

    def onnxruntime(self):
        """Running the policy; and running an empty model, whose time is taken off."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        targets.write_program("onnx", self._empty_program(), self.folder, "empty")

        def calls(file):
            session = onnxruntime.InferenceSession(self.folder / file, options, ["CPUExecutionProvider"])
            names = [output.name for output in session.get_outputs()]
            return repeated(lambda feed: session.run(names, feed), self.feeds)

        return calls("policy.onnx"), calls("empty.onnx")

    def litert(self):
        """Setting the inputs and invoking; and the same on an empty model, whose time is taken off."""

        def calls(program, name):
            targets.write_program("tflite", program, self.folder, name)
            with native_silence():
                interpreter = Interpreter(str(self.folder / f"{name}.tflite"), num_threads=1)
                interpreter.allocate_tensors()
            details = interpreter.get_signature_runner().get_input_details()

            def step(feed):
                for tensor, detail in details.items():
                    interpreter.set_tensor(detail["index"], feed[tensor])
                interpreter.invoke()

            return repeated(step, self.feeds)

        return calls(self.program, "static"), calls(self._empty_program(), "empty")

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

    def limits(self):
        """Doing the program's multiplications and nothing else; and reading its weights and nothing else."""
        products = [node for node in self.program.nodes if node.op in ("matmul", "conv2d")]
        weights = {node.inputs[1] for node in products if node.inputs[1].const is not None}
        multiplications = sum(
            node.output.size * (b.shape[-2] if node.op == "matmul" else b.size // b.shape[0])
            for node in products
            for b in node.inputs[1:]
        )
        return self.timer.multiplying(multiplications), self.timer.reading(sum(b.size for b in weights))
