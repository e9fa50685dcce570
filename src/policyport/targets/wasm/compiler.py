"""Compiling C to WebAssembly, with the clang and the libc that the ziglang package carries."""

import logging
import os
import subprocess
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.contract.targets import WASM
from policyport.extras import require
from policyport.runtime.c.compiler import ZIG_CC, failure_cause

_log = logging.getLogger(__name__)
_FLAGS = (
    *("-target", "wasm32-wasi", "-mexec-model=reactor", "-msimd128"),
    *("-std=c99", "-O2", "-fno-math-errno", "-s"),
    "-Wl,-z,stack-size=65536",  # zig puts it below the data, so an overflow leaves the memory and traps
)


def compile_module(source: str, scratch: Path) -> bytes:
    """Compile `source` in the folder `scratch`, which holds the files that it includes."""
    require("ziglang", WASM.extra)
    _log.info("Compiling to WebAssembly (half a minute longer the first time)")
    (scratch / "module.c").write_text(source, encoding="ascii")
    result = subprocess.run(
        [*ZIG_CC, *_FLAGS, "module.c", "-o", "module.wasm"],
        cwd=scratch,
        env=os.environ | {"ZIG_LOCAL_CACHE_DIR": str(scratch)},  # the user's cache keeps only libc
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise InputError(
            f"ziglang could not compile the policy to WebAssembly ({failure_cause(result)}). "
            "If it cannot write its cache, set ZIG_GLOBAL_CACHE_DIR to a folder that you may write."
        )
    return (scratch / "module.wasm").read_bytes()
