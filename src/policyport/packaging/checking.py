"""Holding a package against the bundle's trace, before it is written."""

from policyport.bundle.reading import Bundle
from policyport.contract.errors import VerificationError, as_input_error
from policyport.contract.manifest import REPORT_FILE
from policyport.verification.report import Report


def stored_tolerance(bundle: Bundle) -> float:
    with as_input_error(f"{REPORT_FILE} in {bundle.folder} has no tolerance", "Export the policy again."):
        return float(bundle.report()["tolerance"])


def require_passed(report: Report) -> None:
    if not report.passed:
        raise VerificationError(f"The package was not written, because {report.failure()}", report)
