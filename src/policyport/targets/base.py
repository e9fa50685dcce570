"""What every target is given."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from policyport.bundle.folders import manifest_without_folders
from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest, TargetInfo
from policyport.contract.training import training_of
from policyport.graph.integers import state_ranges
from policyport.graph.lower import lower
from policyport.graph.origins import strip_origins
from policyport.graph.program import Program
from policyport.graph.ranges import Range
from policyport.graph.rows import from_copies_of_one_row, repeat_rows
from policyport.graph.simplify import simplify


@dataclass(frozen=True)
class TargetOptions:
    opset: int = 18  # onnx
    batch: int = 1  # tflite
    unroll: bool = False  # tflite
    prefix: str = "policy"  # c

    def __post_init__(self) -> None:
        if self.batch < 1:
            raise InputError(f"--batch must be at least 1, not {self.batch}.")

    @classmethod
    def of(cls, manifest: Manifest) -> TargetOptions:
        """Recover the options that a bundle was written with."""
        settings = {key: value for info in manifest.targets.values() for key, value in info.settings.items()}
        opset, tflite = settings.get("opset", ""), manifest.targets.get("tflite", TargetInfo())
        return cls(
            int(opset) if opset.isdecimal() else cls.opset,
            tflite.batch or cls.batch,
            "unroll" in tflite.settings,
            settings.get("prefix", cls.prefix),
        )


@dataclass(frozen=True)
class PolicyGraph:
    """A policy's graph, whose inputs and outputs are the signature's, by name and in order.

    Every model file is written from one, so here this machine's folders leave the graph and the manifest.
    """

    onnx: ir.Model  # shared by all targets, so none may change it
    manifest: Manifest
    fixed_batch: int | None = None  # where the graph works for only this many rows
    reduced: Program | None = None  # `one_row` with weights of lower precision, to write in its place
    _programs: dict[int, Program] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        learning = training_of(self.manifest).layout if self.manifest.training else ()
        strip_origins(self.onnx, [weight.name for weight in learning])
        object.__setattr__(self, "manifest", manifest_without_folders(self.manifest))

    def one_row(self) -> Program:
        """Return the program for one row. A graph that works only for a larger batch gets copies of it."""
        if self.reduced:
            return self.reduced
        program = self.program(self.fixed_batch or 1)
        return from_copies_of_one_row(program) if (self.fixed_batch or 1) > 1 else program

    def integer_states(self) -> dict[str, Range]:
        """Bound what each integer state can hold in an episode, by name."""
        program = self.one_row()
        given = {program.inputs[name]: bounds for name, bounds in self.manifest.index_ranges.items()}
        return {state.name: bounds for state, bounds in state_ranges(program, given).items()}

    def rows(self, count: int) -> Program:
        """Return the program for any number of rows."""
        if count == 1:
            return self.one_row()
        if self.reduced or self.fixed_batch not in (None, count):
            return simplify(repeat_rows(self.one_row(), count))
        return self.program(count)

    def program(self, batch: int) -> Program:
        """Lower the graph to static primitives for `batch` rows, once for all targets."""
        if batch not in self._programs:
            program = self._programs[batch] = lower(self.onnx, batch, spaces=self.manifest.index_ranges)
            for spec in self.manifest.signature.outputs:  # C would write past the end of its struct
                if (shape := program.outputs[spec.name].shape) != (batch, *spec.shape):
                    raise InputError(
                        f"The graph gives {spec.name} the shape {shape} for {batch} rows, but the signature "
                        f"has {spec.shape_text}. Each output must follow from the inputs, row by row."
                    )
        return self._programs[batch]
