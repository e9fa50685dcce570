"""Finding a policy's tensors among the columns of a table."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import EPISODE_START, Role, TensorSpec, default_names
from policyport.contract.trace import Arrays
from policyport.files.tables import Table

# By tensor: its column, one for each element, or a pattern in which {} stands for an element.
ColumnMap = Mapping[str, str | Sequence[str]]

TIME, EPISODE, POLICY_ID = "time", "episode", "policy_id"
_NAMES_SHOWN = 12


def _key(name: str) -> str:
    """Make obs[3], OBS_3 and obs.3 the same."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@dataclass(frozen=True)
class Columns:
    table: Table
    manifest: Manifest
    mapped: ColumnMap = field(default_factory=dict)

    def tensors(self) -> Arrays:
        """Give each tensor that the table holds, and any times and starts of episodes."""
        signature = self.manifest.signature
        beside = [TensorSpec(name, Role.EXTRA, "float32", ()) for name in (EPISODE_START, EPISODE, TIME)]
        specs = {spec.name: spec for spec in (*beside, *signature.step_inputs, *signature.step_outputs)}
        if unknown := [name for name in self.mapped if name not in specs]:
            raise InputError(f"--column names {unknown[0]}, which is none of: {', '.join(specs)}.")
        optional = [specs.pop(x.name) for x in beside[1:] if specs[x.name] is x and x.name not in self.mapped]
        found = {name: array for name, spec in specs.items() if (array := self._tensor(spec)) is not None}
        if len(lengths := {len(array) for array in found.values()}) > 1:
            raise InputError(f"The arrays of {self.table.path} differ in length: {sorted(lengths)}.")
        for spec in optional:
            with suppress(InputError):  # a date or a remark may have such a name too
                if (array := self._tensor(spec)) is not None and {len(array)} == lengths:
                    found[spec.name] = array
        return found

    def lacking(self, spec: TensorSpec, column: str = "") -> InputError:
        names = self.table.names
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        example = f"{spec.name}=NAME_{{}}" if spec.shape else f"{spec.name}=NAME"
        return InputError(
            f"{self.table.path} lacks {column or spec.name}, and holds "
            f"{', '.join(names[:_NAMES_SHOWN]) or 'nothing'}{more}. Name the columns like "
            f"{spec.name}{'[0]' if spec.shape else ''}, or map yours with --column {example}."
        )

    def _tensor(self, spec: TensorSpec) -> np.ndarray | None:
        given, size = self.mapped.get(spec.name), math.prod(spec.shape)
        listed = [x.strip() for x in (given.split(",") if isinstance(given, str) else given or ())]
        stems = listed[:1] or self._stems(spec)
        if len(listed) > 1:
            if len(listed) != size:
                raise InputError(f"--column gives {spec.name} {len(listed)} columns, but it has {size}.")
            return self._stacked(spec, listed)
        spellings = self._element_spellings(spec)
        for stem in stems:
            if "{}" not in stem and (whole := self._named(stem)):
                return self._shaped(spec, self.table.numbers(whole), whole)
            pattern = stem if "{}" in stem else f"{stem}[{{}}]"
            choices = [[pattern.replace("{}", x) for x in elements] for elements in spellings]
            best = max(choices, key=lambda columns: sum(bool(self._named(x)) for x in columns))
            if any(map(self._named, best)):
                return self._stacked(spec, best)
        if given:
            raise self.lacking(spec, stems[0])
        return None

    def _stems(self, spec: TensorSpec) -> list[str]:
        """List what the tensor may be called: also as before any --rename, and without its prefix."""
        if prefix := {Role.OBSERVATION: "obs", Role.ACTION: "action"}.get(spec.role):
            (plain,) = default_names(prefix, [spec.path])
            return [spec.name, plain, plain.removeprefix("obs_")]
        return [spec.name]

    def _element_spellings(self, spec: TensorSpec) -> list[Sequence[str]]:
        if math.prod(spec.shape) > len(self.table.names):  # an image, which only an array can hold
            return [["0", str(len(self.table.names))]]
        flat = [str(index) for index in range(math.prod(spec.shape))]
        by_axis = [",".join(map(str, place)) for place in np.ndindex(spec.shape)] if spec.shape else []
        return [x for x in (flat, by_axis, self.manifest.element_names(spec)) if x]

    def _named(self, wanted: str) -> str | None:
        matches = self._by_key.get(_key(wanted), [])
        if len(matches) > 1 and wanted not in matches:
            raise InputError(f"{self.table.path} has both {' and '.join(matches)}. Remove or rename one.")
        return wanted if wanted in matches else next(iter(matches), None)

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in self.table.names:
            by_key.setdefault(_key(name), []).append(name)
        return by_key

    def _stacked(self, spec: TensorSpec, wanted: Sequence[str]) -> np.ndarray:
        columns = []
        for name in wanted:
            if (found := self._named(name)) is None:
                raise self.lacking(spec, name)
            columns.append(self._shaped(replace(spec, shape=()), self.table.numbers(found), found))
        return self._shaped(spec, np.stack(columns, axis=1).reshape(len(columns[0]), -1), spec.name)

    def _shaped(self, spec: TensorSpec, array: np.ndarray, name: str) -> np.ndarray:
        row, size = array.shape[1:], math.prod(spec.shape)
        if not array.ndim or (row not in (spec.shape, (size,)) and (row or size > 1)):
            raise InputError(
                f"{name} in {self.table.path} has the shape {array.shape}, but each step's {spec.name} has "
                f"{spec.shape}. Pass a log of this policy, with a row for each step."
            )
        return array.reshape(len(array), *spec.shape)
