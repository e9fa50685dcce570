"""Record the ops that the TorchScript interpreter runs, since PyTorch's exporter takes no TorchScript."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch._C._profiler import gather_traceback, symbolize_tracebacks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from policyport.contract.errors import InputError, raise_if_ours
from policyport.frontends.pytorch.branching import Reading, active_reading
from policyport.frontends.pytorch.quantised import refuse_quantised_script
from policyport.frontends.ways import MOST_VISITS, CheckFailed

_DATA_DEPENDENT = (
    "The module makes a float, a list or a shape of a tensor's value, which a graph would freeze. Keep it "
    "in a tensor of a fixed shape, and compare that tensor itself."
)
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
# torch.jit.trace writes an internal op, whose further arguments only choose a backend.
_PUBLIC_OPS = {
    torch.ops.aten._convolution.default: lambda *args: torch.ops.aten.convolution.default(*args[:9])
}


@dataclass(frozen=True)
class _Read:
    """A place where the interpreter took a number out of a tensor."""

    file: str
    line: int
    is_index: bool
    answer: int

    def put_to(self, reading: Reading, value: torch.Tensor) -> int:
        name = reading.places.name((self.file, self.line), self.file, self.line)
        return reading.ask(name, value, self.is_index)


class _AnsweringReads(TorchDispatchMode):
    def __init__(self, answer: Callable[[_Read, torch.Tensor], int]) -> None:
        super().__init__()
        self._answer = answer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _READS:
            return result
        (frames,) = symbolize_tracebacks([gather_traceback(python=False, script=True, cpp=False)])
        file, line = (frames[0]["filename"], frames[0]["line"]) if frames else ("", 0)
        return type(result)(self._answer(_Read(file, line, not isinstance(result, bool), result), args[0]))


def steering_scripts(reading: Reading) -> AbstractContextManager[Any]:
    """Let `reading` answer the branches of any TorchScript that runs."""

    def answer(read: _Read, value: torch.Tensor) -> int:
        is_known = reading.places.names.get((read.file, read.line)) in reading.places.varying
        with torch._C.DisableTorchFunction():
            return read.put_to(reading, value) if is_known else read.answer

    return _AnsweringReads(answer)


class _Way(torch.nn.Module):
    """The ops of one way through a function. `forced` answers some of its reads, by their number."""

    def __init__(
        self, flat: Callable[..., Any], leaves: list[torch.Tensor], forced: Mapping[int, int]
    ) -> None:
        super().__init__()
        reads: list[_Read] = []
        self.error: Exception | None = None

        def answer(read: _Read, _: torch.Tensor) -> int:
            if len(reads) > 4 * MOST_VISITS:
                raise RuntimeError("it loops without end")
            # A loop that was forced to go on is kept going for as long again, which saves recordings.
            last = reads[max(forced)] if forced and max(forced) < len(reads) <= 2 * max(forced) else None
            usual = last.answer if last and last == replace(read, answer=last.answer) else read.answer
            reads.append(replace(read, answer=forced.get(len(reads), usual)))
            return reads[-1].answer

        def attempt(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            try:
                with _AnsweringReads(answer):
                    return flat([x.clone() for x in tensors] if forced else tensors)
            except Exception as error:
                if not forced or isinstance(error, InputError):
                    raise
                self.error = (CheckFailed if isinstance(error, torch.jit.Error) else RuntimeError)(
                    cause(error)
                )
                return []

        # mkldnn, and attention where no gradient is wanted, use fused kernels that ONNX lacks.
        with torch.backends.mkldnn.flags(enabled=False), torch.enable_grad():
            self.ops = make_fx(attempt, _PUBLIC_OPS, _error_on_data_dependent_ops=False)(leaves)
        self.reads = {node: (number, reads[number]) for number, node in _varying_reads(self.ops).items()}

    @property
    def answers(self) -> list[int]:
        return [read.answer for _, read in self.reads.values()]

    def follow(self, leaves: list[torch.Tensor], answers: list[int]) -> Any:
        """Run the ops, and add to `answers`. Gives None once one of them leads another way."""
        if not self.reads:
            return self.ops(leaves)
        interpreter, count = torch.fx.Interpreter(self.ops, garbage_collect_values=False), 0
        interpreter.args_iter = iter(leaves)
        for node in self.ops.graph.nodes:
            if node not in self.reads:
                interpreter.env[node] = interpreter.run_node(node)
                continue
            read, value, reading = self.reads[node][1], interpreter.env[node.args[0]], active_reading()
            if count == len(answers):
                answers.append(
                    read.put_to(reading, value) if reading else int(value) if read.is_index else bool(value)
                )
            if answers[count] != read.answer:
                return None
            count += 1
        if self.error:
            raise self.error
        return interpreter.env[node]


class Recording(torch.nn.Module):
    """A recording runs `function` as plain ops, on nested tensors of the shapes of `examples`.

    Where the function branches on a value, so does the recording. It records each way when it first takes it.
    """

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        super().__init__()
        leaves, structure = pytree.tree_flatten(examples)

        def flat(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            nested = function(*pytree.tree_unflatten(tensors, structure))
            results, self.structure = pytree.tree_flatten(nested)
            return results

        self._record = partial(_Way, flat, leaves)
        try:
            self.ways = torch.nn.ModuleList([self._record({})])
        except Exception as error:
            raise_if_ours(error)
            raise InputError(
                f"The module cannot be traced ({cause(error)}). Pass the nn.Module that it was made from."
            ) from error

    def forward(self, *inputs: Any) -> Any:
        answers: list[int] = []
        way: Any = max(self.ways, key=lambda way: len(way.reads))
        while (
            results := way.follow(
                [x.clone() if way.reads else x for x in pytree.tree_leaves(inputs)], answers
            )
        ) is None:
            fitting = [x for x in self.ways if x.answers[: len(answers)] == answers]
            if not fitting:
                numbers = (number for number, _ in way.reads.values())
                with torch._C.DisableTorchFunction():
                    self.ways.append(self._record(dict(zip(numbers, answers, strict=False))))
            way = max(fitting or self.ways[-1:], key=lambda way: len(way.reads))
        return pytree.tree_unflatten(results, self.structure)


def refuse_lists(module: torch.jit.ScriptModule) -> None:
    """Refuse tolist(), which the interpreter does by itself, so that no recording would show it."""
    if module.inlined_graph.findAllNodes("prim::tolist"):
        raise InputError(_DATA_DEPENDENT)


def _varying_reads(ops: torch.fx.GraphModule) -> dict[int, torch.fx.Node]:
    """Find the reads of flags and indices that vary, by their number. Reads of constants are dropped."""
    varying: set[torch.fx.Node] = set()
    found, numbers = {}, itertools.count()
    for node in list(ops.graph.nodes):
        number = next(numbers) if node.target in _READS else None
        reads_number = torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
        if node.op == "placeholder" or any(varying.intersection(_bases(x)) for x in node.all_input_nodes):
            if number is not None and not node.args[0].meta["val"].is_floating_point():
                found[number] = node
            elif reads_number or _shape_varies(node, varying):
                raise InputError(_DATA_DEPENDENT)
            varying.update([node, *(_bases(node.args[0]) if writes_in_place(node) else ())])
        elif reads_number and not node.users:
            ops.graph.erase_node(node)
    ops.recompile()
    return found


def _shape_varies(node: torch.fx.Node, varying: set[torch.fx.Node]) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(x in varying and x.meta["val"].dtype is torch.bool for x in node.args[1])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def writes_in_place(node: torch.fx.Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def _bases(node: Any) -> list[torch.fx.Node]:
    """List `node` and the tensors that it is a view of."""
    if not isinstance(node, torch.fx.Node):
        return []
    return [node, *_bases(node.args[0])] if getattr(node.target, "is_view", False) else [node]


def cause(error: BaseException) -> str:
    """Return the reason for an error, without the traceback that the interpreter puts before it."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


class _RecordedScript(torch.nn.Module):
    """This stands in for a TorchScript part. Eager calls record it, and a trace finds the recording."""

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        self._script = [script]  # in a list, where the exporter does not find it
        self.recordings = torch.nn.ModuleDict()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            found = getattr(vars(self)["_script"][0], name) if not name.startswith("_") else None
            if found is None:
                raise
        return partial(self._call, name) if isinstance(found, torch.ScriptMethod) else found

    def forward(self, *inputs: Any) -> Any:
        return self._call("forward", *inputs)

    def _call(self, method: str, *inputs: Any) -> Any:
        key = f"{method} {[tuple(x.shape) for x in pytree.tree_leaves(inputs)]}"
        if key not in self.recordings:
            (script,) = self._script
            refuse_lists(script)
            refuse_quantised_script(script)
            with torch.jit.optimized_execution(False):
                self.recordings[key] = Recording(getattr(script, method), *inputs)
        return self.recordings[key](*inputs)


def record_scripts(module: torch.nn.Module, prefix: str = "") -> bool:
    """Replace the TorchScript parts of `module`, which then takes one row. Return whether it had any."""
    found = False
    for name, part in module.named_children():
        if isinstance(part, torch.jit.ScriptModule):
            _refuse_memory(part, prefix + name)
            module._modules[name], found = _RecordedScript(part), True
        else:
            found |= record_scripts(part, f"{prefix}{name}.")
    return found


def _refuse_memory(script: torch.jit.ScriptModule, name: str) -> None:
    """Refuse a script that still has attributes once freezing has made constants of the unwritten ones."""
    graph = torch.jit.freeze(script.eval(), optimize_numerics=False).graph
    if graph.findAllNodes("prim::SetAttr") or graph.findAllNodes("prim::GetAttr"):
        raise InputError(
            f"The TorchScript part {name} keeps memory in its attributes, which an export would freeze. "
            "Script the whole module with torch.jit.script and pass that: its memory then becomes state."
        )
