"""Reading and writing .npz files, within the limits and without pickles."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from policyport.spec.errors import as_input_error
from policyport.spec.limits import open_archive


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with (
        open_archive(path) as archive,
        as_input_error(f"{path} is not a sound .npz file", "Write it again with numpy.savez."),
    ):
        return {member.filename.removesuffix(".npy"): _read(archive, member) for member in archive.infolist()}


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
        # numpy would allocate whatever the header claims before it notices.
        if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
            raise ValueError(f"{member.filename} is shorter than its header says")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Like numpy.savez, but for any name, and with the same bytes every time."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                npy.write_array(file, np.asarray(array), allow_pickle=False)
