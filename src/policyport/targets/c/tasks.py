"""Steps that threads can share. Each becomes a function of a task's number, which tasks.h calls."""

import re
from collections.abc import Sequence

from policyport.targets.c import text
from policyport.targets.c.unit import Unit
from policyport.targets.c.views import Buffer

# The least that a task should do: some microseconds, since handing it to another core takes about one.
MULTIPLICATIONS_PER_TASK, ELEMENTS_PER_TASK = 2**18, 2**13
MOST_TASKS = 256


def outlined(
    unit: Unit, lines: Sequence[str], buffers: Sequence[Buffer], scratch: Buffer | None, most: int
) -> list[str]:
    """Move `lines`, which do one `part` of a step on `buffers`, into a function, and call that."""
    unit.kernels.add("tasks.h")
    # Numbered by position, so that steps which differ only in their buffers share a function.
    names = {buffer.name: f"a{number}" for number, buffer in enumerate(buffers)}
    any_name = re.compile(rf"(?<![\w>])({'|'.join(map(re.escape, names))})\b")
    head = ["const pp_job *const job = (const pp_job *)data;", "const pp_part part = {task, job->tasks};"]
    for number, buffer in enumerate(buffers):
        kind, array = text.C_TYPES[buffer.dtype], f"job->arrays[{number}]"
        place = f"pp_own_scratch(job, task, {array})" if buffer is scratch else array
        head.append(f"{kind} *const a{number} = ({kind} *){place};")
    renamed = [any_name.sub(lambda found: names[found[0]], line) for line in lines]
    function = unit.function("part", "void *data, int task", [*head, *renamed])
    arrays = f"void *const arrays[] = {{{', '.join(f'(void *){name}' for name in names)}}};"
    return text.block("", [arrays, f"pp_run_tasks({function}, {most}, arrays, workspace, threads);"])
