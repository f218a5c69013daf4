"""Splits a loss into the weighted terms of its final sum.

The autograd graph shows the sum but keeps no values. So scalars that pass by (a loss function's
result, an entry of a dict, a variable of the caller's) leave their name and value on their node.
A term's weight is the gradient that reaches it. Whatever has no name is the rest of the sum.
"""

import enum
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from traintape._inspect.frames import program_frames, variables
from traintape._inspect.naming import unique
from traintape._inspect.nested import children
from traintape._inspect.objects import is_tensor
from traintape._native import Reading
from traintape._runtime.context import Context

_SUMS = ("AddBackward", "SubBackward", "RsubBackward")
_SCALINGS = (*_SUMS, "MulBackward", "DivBackward", "NegBackward", "ToCopyBackward", "CloneBackward", "_DDPSinkBackward")
_REDUCTIONS = ("SumBackward", "MeanBackward")
# A longer sum runs over samples or time steps, not over objectives.
_MOST_TERMS = 64
# More terms than this with one name are one objective.
_MOST_NAMESAKES = 4
_CALLER_FRAMES = 3
_REST = "rest"


class Naming(enum.IntEnum):
    """Where a name came from; a later one is a better name."""

    FUNCTION = 0
    VARIABLE = 1
    ENTRY = 2


@dataclass(slots=True)
class _Label:
    name: str
    naming: Naming
    value: Reading
    #: A loss function's result is one term, however it was computed.
    is_whole: bool


@dataclass(slots=True)
class Term:
    name: str
    value: Reading | None
    gradient: Reading | None = None
    hook: RemovableHandle | None = None


def is_scalar(value: Any) -> TypeGuard[Tensor]:
    return (
        is_tensor(value)
        and value.is_floating_point()
        and value.dim() <= 1
        and not value.is_nested
        and value.numel() == 1
    )


def _operands(node: Node) -> list[Node]:
    return [operand for operand, _ in node.next_functions if operand is not None]


def _kind(node: Node) -> str:
    return type(node).__name__


def scalings(node: Node) -> Iterator[Node]:
    """The node, and those beneath it for as long as each merely scales or shifts the next."""
    while True:
        yield node
        if not _kind(node).startswith(_SCALINGS) or len(operands := _operands(node)) != 1:
            return
        if len(node.next_functions) > 2:
            return
        node = operands[0]


def _summands(node: Node) -> list[Node]:
    operands = _operands(node) if _kind(node).startswith(_SUMS + _REDUCTIONS) else []
    if _kind(node).startswith(_REDUCTIONS) and operands and _kind(operands[0]).startswith("StackBackward"):
        return _operands(operands[0])
    return operands if _kind(node).startswith(_SUMS) and len(operands) > 1 else []


_Found = tuple[Node, _Label] | None


class _TooManyTerms(Exception):
    pass


class Components:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._key = f"traintape term {id(self)}"
        #: Entries of a dict of losses that have no gradient.
        self._constants: dict[str, Reading] = {}
        self._budget = 0

    def name(self, loss: Tensor, name: str, naming: Naming, reading: Reading | None = None) -> None:
        if not is_scalar(loss) or loss.grad_fn is None:
            return
        metadata: Any = loss.grad_fn.metadata
        label = metadata.get(self._key)
        if label is None:
            if value := reading or self._context.meter.tensor(loss):
                metadata[self._key] = _Label(name, naming, value, is_whole=naming is Naming.FUNCTION)
        elif naming > label.naming or naming is label.naming is Naming.FUNCTION:
            label.name, label.naming = name, naming

    def name_entries(self, output: Any, depth: int = 1) -> None:
        """Takes the scalars in a dict for components, be it the output or an item of it."""
        items = children(output)
        entries = [(key, item) for key, item in items if type(key) is str and is_scalar(item)]
        for key, loss in entries if any(loss.requires_grad for _, loss in entries) else ():
            if loss.requires_grad:
                self.name(loss, key, Naming.ENTRY)
            elif reading := self._context.meter.tensor(loss):
                self._constants[key] = reading
        for _, item in items if depth else ():
            if not issubclass(type(item), Tensor | tuple | list | None):
                self.name_entries(item, depth - 1)

    def find(self, root: Tensor) -> list[Term]:
        """The terms of a root, hooked so that the coming backward pass leaves their weights."""
        constants, self._constants = self._constants, {}
        if root.grad_fn is None or not is_scalar(root):
            return []
        *_, top = scalings(root.grad_fn)
        if _summands(top):
            self._name_variables()
        elif not constants:
            return []
        try:
            self._budget = _MOST_TERMS
            found = self._terms(root.grad_fn, is_root=True)
        except _TooManyTerms:
            return []
        named = list({id(term[0]): term for term in found if term is not None}.values())
        terms = self._hooked(named)
        # A constant leaves no node, only an empty operand of a sum.
        if _adds_constant(root.grad_fn):
            terms += [Term(name, value) for name, value in constants.items() if not _is_metric(name)]
        if None in found and terms:
            terms.append(Term(unique(_REST, {term.name for term in terms}), None))
        if len({term.name for term in terms}) > 1:
            return terms
        release(terms)
        return []

    def _terms(self, top: Node, is_root: bool = False) -> list[_Found]:
        best: _Found = None
        for node in scalings(top):
            metadata: Any = node.metadata
            label: _Label | None = metadata.get(self._key)
            if label is not None and (best is None or label.naming >= best[1].naming):
                best = (node, label)
            if label is not None and label.is_whole:
                return [best]
        self._budget -= max(0, len(_summands(node)) - 1)
        if self._budget < 0:
            raise _TooManyTerms
        parts = [term for summand in _summands(node) for term in self._terms(summand)]
        if not parts:
            return [best]
        has_entries = any(part is not None and part[1].naming is Naming.ENTRY for part in parts)
        keeps_whole = (
            best is not None and not is_root and not has_entries and (None in parts or best[1].naming is Naming.ENTRY)
        )
        return [best] if keeps_whole else parts

    def _hooked(self, named: list[tuple[Node, _Label]]) -> list[Term]:
        namesakes = Counter(label.name for _, label in named)
        terms: list[Term] = []
        for node, label in named:
            name = (
                label.name
                if namesakes[label.name] > _MOST_NAMESAKES
                else unique(label.name, {term.name for term in terms})
            )
            term = Term(name, label.value)

            def take_weight(gradients: tuple[Tensor | None, ...], term: Term = term) -> None:
                if gradients[0] is not None:
                    term.gradient = self._context.meter.tensor(gradients[0])

            term.hook = node.register_prehook(self._context.guard(take_weight))
            terms.append(term)
        return terms

    def _name_variables(self) -> None:
        for caller in itertools.islice(program_frames(), _CALLER_FRAMES):
            for name, value in variables(caller):
                if issubclass(type(value), Tensor):
                    self.name(value, name, Naming.VARIABLE)
                elif type(value) is dict and len(value) <= _MOST_TERMS:
                    for key, item in list(value.items()):
                        if type(key) is str and issubclass(type(item), Tensor):
                            self.name(item, key, Naming.ENTRY)


def release(terms: list[Term]) -> None:
    for term in terms:
        if term.hook is not None:
            term.hook.remove()


def _is_metric(name: str) -> bool:
    return any(word in name.lower() for word in ("acc", "metric", "error", "count", "num"))


def _adds_constant(top: Node) -> bool:
    waiting = [top]
    while waiting:
        for node in scalings(waiting.pop()):
            if _kind(node).startswith(_SUMS) and len(_operands(node)) < len(node.next_functions):
                return True
        waiting += _summands(node)
    return False
