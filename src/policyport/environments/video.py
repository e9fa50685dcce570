"""Recording what an environment renders, as a video file."""

import itertools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from policyport.contract.errors import as_input_error
from policyport.environments import Environment
from policyport.extras import require

_MOST_FPS = 30
_CANNOT_RENDER = (
    "A factory must make it with render_mode='rgb_array'. With no display, MuJoCo needs EGL (libegl1 and "
    "libgl1-mesa-dri on Debian), or MUJOCO_GL=osmesa with libosmesa6."
)


def render_without_display() -> None:
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("MUJOCO_GL", "egl")


@contextmanager
def recording(env: Environment, path: Path) -> Iterator[Callable[[], None]]:
    """Give a function to call at each step. `path` is replaced only by a whole video."""
    av, rate = require("av", "video"), env.frames_per_second
    every, steps = math.ceil(rate / _MOST_FPS), itertools.count()
    with ExitStack() as stack:
        with as_input_error(f"{path} cannot be written as a video", "Name a file such as walk.mp4."):
            draft = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), path.name)
            container = stack.enter_context(av.open(str(draft), "w"))
            stream = container.add_stream(
                container.default_video_codec, Fraction(rate / every).limit_denominator(100)
            )
            stream.pix_fmt = "rgb8" if path.suffix == ".gif" else "yuv420p"

        def add_frame() -> None:
            if (step := next(steps)) % every:
                return
            with as_input_error(f"{env.name} gives no picture", _CANNOT_RENDER):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(env.render()), "rgb24")
            if step == 0:  # codecs want even sides
                stream.width, stream.height = (side + side % 2 for side in (frame.width, frame.height))
            container.mux(stream.encode(frame))

        yield add_frame
        container.mux(stream.encode())
        container.close()
        draft.replace(path)
