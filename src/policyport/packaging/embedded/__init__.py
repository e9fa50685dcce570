"""One library for Arduino, PlatformIO and CMake: the C target, a self-test, and what they take."""

import re
from pathlib import Path

from policyport._version import __version__
from policyport.bundle.reading import Bundle
from policyport.contract.findings import note
from policyport.contract.targets import C
from policyport.packaging.base import (
    Package,
    PackageOptions,
    c_suffixes,
    copy_file,
    require_passed,
    write_file,
)
from policyport.packaging.embedded import self_test
from policyport.packaging.embedded.footprint import footprint_of
from policyport.packaging.embedded.library import Library
from policyport.packaging.folder import whole_folder
from policyport.templating import render

_LONGEST_NAME = 63  # that Arduino allows


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    bundle.require_target("c")
    library = Library.of(bundle.manifest)
    recording, stem = self_test.record_for(bundle, library), library.stem
    values = {
        "library": library,
        "name": re.sub(r"[^A-Za-z0-9]+", "_", options.name).strip("_")[:_LONGEST_NAME] or stem,
        "pp": library.prefix,
        "PP": library.prefix.upper(),
        "stem": stem,
        "steps": self_test.initializers(recording, library),
        "spare_choices": recording.spare_choices,
        "version": __version__,
    }
    paths = {
        "self_test.h": f"src/{stem}_self_test.h",
        "self_test.c": f"src/{stem}_self_test.c",
        "self_test_main.c": "extras/self_test_main.c",
        "SelfTest.ino": "examples/SelfTest/SelfTest.ino",
        **{name: name for name in ("library.properties", "library.json", "CMakeLists.txt")},
    }
    with whole_folder(out) as folder:
        for suffix in c_suffixes(bundle, f"{C.path}/policy"):
            copy_file(bundle, f"{C.path}/policy{suffix}", folder / "src" / f"{stem}{suffix}")
        for template, path in paths.items():
            write_file(folder / path, render(__package__, template, **values))
        require_passed(self_test.run_here(folder / "src", library, recording))
        footprint = footprint_of(folder / "src", library)
        write_file(folder / "README.md", render(__package__, "README.md", footprint=footprint, **values))
    usage = "README.md there shows how to build it, and to run its self-test on your board."
    return Package(options.name, out, [note("footprint", footprint.summary), note("usage", usage)])
