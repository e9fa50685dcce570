"""The order in which a log's readings are judged: each check sees them as the earlier ones corrected them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from policyport.contract.manifest import Manifest
from policyport.contract.readings import UsualReadings, usual_readings
from policyport.contract.reference import InputStatistics
from policyport.contract.trace import Trace
from policyport.field import dropouts
from policyport.field.changes import Change, changed
from policyport.field.findings import LogFinding
from policyport.field.kinematics import Kinematics, Suspect, before_falls
from policyport.field.log import Log
from policyport.field.ranges import bands, out_of_range
from policyport.graph.variants import find_normalizers


@dataclass
class Readings:
    log: Log  # as corrected so far
    findings: list[LogFinding] = field(default_factory=list)
    fixes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def take(self, suspects: Iterable[Suspect | None]) -> None:
        for finding, fix in list(filter(None, suspects)):
            self.findings.append(finding)
            if fix:
                self.fixes.append(fix)
                self.log = changed(self.log, [fix])


def known_readings(
    manifest: Manifest, model: ir.Model, stored: dict[str, UsualReadings], real: Trace | None
) -> dict[str, UsualReadings]:
    """Join what a bundle stores, or else its `real` steps, with any normaliser in its graph."""
    shapes = {spec.name: (1, *spec.shape) for spec in manifest.signature.inputs}
    normalizers = {
        name: InputStatistics.of(x.mean, x.std)
        for x in find_normalizers(model)
        if (name := x.input_name)
        and np.broadcast_shapes(x.mean.shape, x.std.shape, shapes[name]) == shapes[name]
    }
    found = usual_readings(manifest.signature, normalizers, None if stored else real)
    for name, played in stored.items():
        inside = None if played.is_from_normalizer else found.get(name)
        found[name] = (
            replace(played, mean=inside.mean, std=inside.std, is_from_normalizer=True) if inside else played
        )
    return found


def judge_readings(manifest: Manifest, log: Log, usual: dict[str, UsualReadings]) -> Readings:
    readings, limits = Readings(log), bands(manifest, usual)
    dropped = [*dropouts.gaps(manifest, log), *dropouts.stuck_or_stale(manifest, log, usual)]
    timing, is_usable = list(dropouts.late_steps(manifest, log)), ~log.is_open
    if controller := manifest.own_controller:
        names = {str(manifest.sensor_of(spec)): spec.name for spec in manifest.signature.step_inputs}
        readings.take([Kinematics(manifest, log, names, controller.period).orientation()])
        is_up = before_falls(readings.log, names["orientation"])
        if not is_up.all():
            readings.notes.append(f"The robot falls at step {is_up.argmin()}. Ranges are judged up to there.")
        is_usable &= is_up
        position = names["joint_position"]
        readings.take([out_of_range(manifest, readings.log, position, limits.pop(position), is_usable)])
        if Kinematics(manifest, readings.log, names, controller.period).joints_are_as_fast():
            del limits[names["joint_velocity"]]
        if not any(x.cause == "another rate" for x in timing):
            faulty = {x.input for x in dropped if x.cause != "NaN"}
            suspects = Kinematics(manifest, readings.log, names, controller.period).velocities()
            is_unmended = any(x.cause == "out of range" and x.input == position for x in readings.findings)
            readings.take(() if faulty or is_unmended else suspects)
    blamed = {finding.input for finding in readings.findings}
    readings.take(
        out_of_range(manifest, readings.log, name, band, is_usable)
        for name, band in limits.items()
        if name not in blamed
    )
    stuck = {x.input: set(x.elements) for x in dropped if x.cause == "stuck"}
    others = [x for x in readings.findings if not set(x.elements) <= stuck.get(x.input, set())]
    readings.findings = [*others, *dropped, *timing]
    if unknown := [
        x for x, band in limits.items() if x not in usual and not np.isfinite(band.high - band.low).any()
    ]:
        readings.notes.append(
            f"Not checked: the range of {', '.join(unknown)}, of which the bundle knows nothing. Export with "
            "--env or --trace."
        )
    return readings
