"""Following a tutorial's commands, as a reader would."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]


def follow(name, folder, changes=None):
    """Run the page's commands after its install, in this environment, and return what they print."""
    page = (ROOT / "docs/tutorials" / name).read_text("utf-8")
    install, *blocks = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert "pip install" in install
    script = "".join(blocks)
    for written, taken in (changes or {}).items():
        assert written in script
        script = script.replace(written, str(taken))

    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "out").mkdir()
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    with (
        (folder / "printed").open("w") as printed,
        subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=os.environ | variables,
            stdout=printed,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as shell,
    ):
        shell.wait()
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # a server that a failed step left running
    text = (folder / "printed").read_text("utf-8")
    assert shell.returncode == 0, text[-4000:]
    return text
