"""From what was expected and what came out to a Check."""

from dataclasses import dataclass

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.trace import Arrays, Trace
from policyport.verification.compare import differences
from policyport.verification.diagnosis import Failure
from policyport.verification.report import Check, Mismatch

_ERROR_SPANS = 200


@dataclass(frozen=True)
class Judge:
    manifest: Manifest
    tolerance: float

    def check(
        self, target: str, name: str, expected: Trace, actual: Arrays, steps: np.ndarray | None = None
    ) -> Check:
        """Compare the outputs. `steps` gives each row's number in the trace, if they are not in order."""
        found = differences(self.manifest, expected, actual, self.tolerance)
        compared = [spec for spec in self.manifest.signature.step_outputs if spec.name in found.wrong]
        mismatch = None
        if found.differs.any():
            row = int(found.differs.argmax())
            output = next(spec for spec in compared if found.wrong[spec.name][row])
            wanted, got = expected.outputs[output.name], actual[output.name]
            failure = Failure(self.manifest, expected, output, wanted, got, found.wrong[output.name])
            cause = failure.likely_cause(is_slight=found.errors.max() < 30 * self.tolerance)
            step = row if steps is None else int(steps[row])
            mismatch = Mismatch(step, output.name, show(wanted[row]), show(got[row]), cause)
        continuous = any(spec.dtype == "float32" for spec in compared)
        over_time = found.errors if continuous else found.differs.astype(float)
        spans = np.array_split(over_time, min(len(over_time), _ERROR_SPANS))
        return Check(
            target,
            name,
            steps=len(expected),
            max_error=float(found.errors.max()) if continuous else None,
            differing=int(found.differs.sum()),
            near_ties=int(found.near_ties.sum()),
            mismatch=mismatch,
            errors=tuple(float(f"{span.max():.2g}") for span in spans),
        )


def show(values: np.ndarray) -> str:
    return np.array2string(np.asarray(values), precision=6, threshold=12, separator=", ", max_line_width=400)
