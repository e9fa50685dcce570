"""Checking a model, which is called on whole sequences, has no state and does not act."""

import logging

import numpy as np

from policyport.contract.errors import calling_user_code, first_line
from policyport.contract.reference import Original, ReferenceInput
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.runtime.runners import Runner
from policyport.verification.report import Check, Mismatch
from policyport.verification.verifier import Verifier

_log = logging.getLogger(__name__)


class ModelVerifier(Verifier):
    """Verifies a model. Its trace holds one sequence per row, all of one length."""

    def against_original(self, original: Original, branches: object = None) -> Trace:
        _log.info("Asking the original")
        self.report.witness.append(original.witness.value)
        traces = [self._answer(original, inputs) for inputs in original.cases]
        self._replay(traces[0])
        for target, runner in self.runners.items():
            self.report.checks += [self._compare(target, runner, trace, len(trace)) for trace in traces[1:]]
        if self.recording and self.report.passed:
            self.against_recording(self.recording)
        return traces[0]

    def _answer(self, original: Original, inputs: Arrays) -> Trace:
        signature = self.manifest.signature
        given = ReferenceInput({spec.path: inputs[spec.name].copy() for spec in signature.inputs})
        with calling_user_code("The original model failed on valid inputs", "Check its forward pass."):
            answer = original.reference(given)
        rows = len(inputs[signature.inputs[0].name])
        return Trace(inputs, np.ones(rows, bool), {x.name: answer.extras[x.path] for x in signature.outputs})

    def _replay(self, trace: Trace) -> None:
        for target, runner in self.runners.items():
            _log.info(f"Replaying {len(trace)} sequences in {target}")
            for rows in sorted({1, len(trace)}):
                self.report.checks.append(self._compare(target, runner, trace, rows))

    def _compare(self, target: str, runner: Runner, trace: Trace, rows: int) -> Check:
        name = f"replay, batch {rows}, length {next(iter(trace.inputs.values())).shape[1]}"
        batches = np.arange(len(trace)).reshape(-1, rows)
        try:
            outputs = concatenate([runner(trace.take(batch).inputs) for batch in batches])
        except Exception as error:
            failure = Mismatch(0, "the call", "its outputs", "an error", first_line(error))
            return Check(target, name, len(trace), mismatch=failure)
        for output, expected in trace.outputs.items():
            wanted, found = _layout(expected), _layout(outputs.get(output))
            if found != wanted:
                failure = Mismatch(0, output, wanted, found, "a length is built into the file.")
                return Check(target, name, len(trace), mismatch=failure)
        return self._judge.check(target, name, trace, outputs)


def _layout(array: np.ndarray | None) -> str:
    return "missing" if array is None else f"{array.dtype}{list(array.shape)}"
