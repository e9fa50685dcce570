"""Finding out whether a `step` and `reset` that cannot be traced change what passes through them."""

import ast
import copy
import inspect
import re
import textwrap
from itertools import takewhile
from typing import Any

from policyport.contract.errors import as_input_error
from policyport.environments.wrappers import is_of_library
from policyport.steps.wrappers.isolation import Isolated, borrowed_by, detached

WATCHED_STEPS = 300
_OWN_FUNCTION = re.compile(r"(self\.)?(?!(abs|float|int|len|max|min|print|sum)$)\w+")
_BASES = (
    *("Wrapper", "ObservationWrapper", "ActionWrapper"),
    *("VectorWrapper", "VectorObservationWrapper", "VectorActionWrapper"),
)


def has_own_stepping(wrapper: Any) -> bool:
    """Whether `step` or `reset` is other than that of Gymnasium's base classes."""
    return bool(_own_stepping(wrapper))


def _own_stepping(wrapper: Any) -> list[Any]:
    own = takewhile(lambda x: not (x.__name__ in _BASES and is_of_library(x)), type(wrapper).__mro__)
    return [vars(base)[name] for base in own for name in ("step", "reset") if name in vars(base)]


def plainly_hands_on(wrapper: Any, was_played: bool) -> bool:
    """Whether the code of `step` and `reset` shows that they pass actions and observations on untouched.

    Play alone cannot show that, since a change may come only rarely.
    """
    trees = [_parsed(method) for method in _own_stepping(wrapper)]
    codes = (getattr(type(wrapper), name, None) for name in ("observation", "action"))
    read = {name for method in codes if method for name in method.__code__.co_names} - {"env"}
    written = (_written_by(node) for tree in trees if tree for node in ast.walk(tree))
    if any(read.intersection(re.findall(r"^self\.(\w+)", ast.unparse(x))) for x in written if x):
        return False
    return all(isinstance(tree, ast.FunctionDef) and _hands_on(tree, was_played) for tree in trees)


def _hands_on(method: ast.FunctionDef, was_played: bool) -> bool:
    """Whether it calls inward once, with its own action, and returns the observation that it got."""
    nodes, inward = list(ast.walk(method)), (f"self.env.{method.name}", f"super().{method.name}")
    calls = [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) in inward]
    actions = [x.arg for x in method.args.args[1:2]] if method.name == "step" else []
    if len(calls) != 1 or [ast.unparse(x) for x in calls[0].args[: len(actions)]] != actions:
        return False
    bound = [_first(x.targets[0]) for x in nodes if isinstance(x, ast.Assign) and x.value is calls[0]]
    passing = {*actions, *map(ast.unparse, bound)}
    written = (x for node in nodes if (x := _written_by(node)) and x not in bound)
    if any(re.split(r"[\[.]", ast.unparse(x))[0] in passing for x in written):
        return False
    # Only play shows what a function of the user's own does to its arguments.
    others = (
        x
        for x in nodes
        if isinstance(x, ast.Call) and x is not calls[0] and _OWN_FUNCTION.fullmatch(ast.unparse(x.func))
    )
    arguments = (x for call in others for x in (*call.args, *(keyword.value for keyword in call.keywords)))
    if not was_played and any(ast.unparse(x) in passing for x in arguments):
        return False
    returned = (x.value for x in nodes if isinstance(x, ast.Return))
    return all(
        x is calls[0] or (x and bound and ast.unparse(_first(x)) == ast.unparse(bound[0])) for x in returned
    )


def may_repeat(wrapper: Any) -> bool:
    """Whether its `step` has a loop around a step of the environment."""
    if (tree := _parsed(type(wrapper).step)) is None:
        return False
    loops = (x for x in ast.walk(tree) if isinstance(x, (ast.For, ast.While, ast.ListComp)))
    return any(".step(" in ast.unparse(loop) for loop in loops)


def _parsed(method: Any) -> ast.stmt | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(method)))).body[0]
    except (OSError, TypeError, SyntaxError):  # as for a class that was typed at a prompt
        return None


def _written_by(node: ast.AST) -> ast.AST | None:
    """Find what `node` may change: a target, an `out=`, or the object of a method that stands by itself."""
    match node:
        case (
            ast.keyword(arg="out", value=target) | ast.Expr(value=ast.Call(func=ast.Attribute(value=target)))
        ):
            return target
    return node if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)) else None


def _first(node: ast.expr) -> ast.expr:
    return node.elts[0] if isinstance(node, ast.Tuple) and node.elts else node


class _Watched:
    """The environment beneath the wrapper, which notes what it takes and gives."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.calls: list[tuple[Any, Any]] = []  # the action, or None for a reset, and the observation

    def reset(self, **options: Any) -> Any:
        return self._noted(None, self._env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._noted(copy.deepcopy(action), self._env.step(action))

    def _noted(self, action: Any, result: Any) -> Any:
        self.calls.append((action, copy.deepcopy(result[0])))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def what_stepping_changes(wrapper: Any, methods: Isolated) -> tuple[str, int]:
    """Play at random, and name what `wrapper` changes beyond its `methods`. Also count its repeats."""
    from gymnasium.utils.env_checker import data_equivalence

    beneath, actions, is_over = _Watched(wrapper.env), copy.deepcopy(wrapper.action_space), True
    copied, counts = detached(wrapper, beneath, {id(x): x for x in borrowed_by(wrapper)}), set()
    actions.seed(0)
    with as_input_error(
        f"Playing under {type(wrapper).__name__} failed", "It must take any action of its space."
    ):
        for step in range(WATCHED_STEPS):
            beneath.calls, action = [], actions.sample()
            result = copied.reset(seed=step) if is_over else copied.step(copy.deepcopy(action))
            if not beneath.calls or any((taken is None) != is_over for taken, _ in beneath.calls):
                return "how the environment steps", 0
            try:
                if is_over:
                    observation = (plain := methods.copy()).reset(beneath.calls[-1][1])
                else:
                    (wanted,), observation = plain.step(action, beneath.calls[-1][1])
            except Exception:  # its methods alone lack what its reset makes
                return "what it remembers", 0
            if is_over:
                is_over = False
            else:
                if not all(data_equivalence(taken, wanted, exact=True) for taken, _ in beneath.calls):
                    return "actions", 0
                if not (is_over := bool(result[2] or result[3])):
                    counts.add(len(beneath.calls))
            if not data_equivalence(result[0], observation, exact=True):
                return "observations", 0
    return ("how often the environment steps", 0) if len(counts) > 1 else ("", max(counts, default=1))
