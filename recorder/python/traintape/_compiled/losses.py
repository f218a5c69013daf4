"""Finds the calls of loss functions in a graph, and how to get each one's result and operands."""

import inspect
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from traintape import _torch
from traintape._compiled.recipes import Operation, Output, Recipe, RecipeWriter, Shape
from traintape._compiled.traced import TracedGraph, example, is_plain, keeps_values, operation, users_of
from traintape._inspect.loss_functions import LOSS_FUNCTIONS, has_weights, named_arguments

_INVERSES = {"mul": operator.truediv, "div": operator.mul, "truediv": operator.mul}


@dataclass(frozen=True, slots=True)
class PlannedLoss:
    function: str
    #: From the graph's outputs. None if they do not give it, as when the graph adds other terms to it.
    result: Recipe | None
    #: For that case, the function's arguments by name, to call it again.
    arguments: Recipe | None
    dtype: torch.dtype
    #: Its elements, in any order.
    prediction: Recipe | None
    prediction_shape: Shape
    target: Recipe | None
    reduction: Recipe | None
    ignore_index: Recipe | None
    is_weighted: bool

    def repeat(self, arguments: Mapping[str, Any]) -> Any:
        """Calls the function as autocast did in the graph, and unseen by the recorder's own wrapper."""
        floats = {name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()}
        cast = {name: value.to(self.dtype) if name in floats else value for name, value in arguments.items()}
        return inspect.unwrap(getattr(functional, self.function))(**cast)


def losses_in(graph: TracedGraph, recipes: RecipeWriter, layers: Mapping[Node, int]) -> list[PlannedLoss]:
    def recipe(value: Any, only_elements: bool = False) -> Recipe | None:
        found = recipes.write(value, outputs=True, only_elements=only_elements)
        return found or recipes.write(value, layers=layers, only_elements=only_elements)

    losses = []
    for node in graph.nodes:
        name = operation(node) or ""
        if name in LOSS_FUNCTIONS and node.target is getattr(functional, name) and is_plain(node):
            given = named_arguments(name, node.args, node.kwargs)
            prediction, result = next(iter(given.values())), _from_outputs(node, graph, recipes)
            planned = PlannedLoss(
                name,
                result,
                None if result else recipe(given),
                example(node).dtype,
                recipe(prediction, only_elements=True),
                recipes.shape(prediction),
                recipes.write(given.get("target", given.get("targets")), outputs=True),
                recipes.write(given.get("reduction")),
                recipes.write(given.get("ignore_index")),
                has_weights(given),
            )
            losses.append(planned)
    return losses


def _from_outputs(node: Node, graph: TracedGraph, recipes: RecipeWriter) -> Recipe | None:
    """The output that a loss is, or that it is after a factor is undone, such as the count of accumulated batches."""
    if _torch.version(example(node)):
        return None
    if node in graph.outputs:
        return Recipe(Output(graph.outputs[node]))
    for user in users_of(node):
        name, operands = operation(user), list(user.args)
        if keeps_values(user) and name in ("float", "to", "clone", "detach") and operands[0] is node:
            if found := _from_outputs(user, graph, recipes):
                return found
        elif name in _INVERSES and len(operands) == 2 and not user.kwargs and (name == "mul" or operands[0] is node):
            other = operands[operands[0] is node]
            # A factor of 0 cannot be undone, and a tensor may be 0.
            is_number = name != "mul" and example(other).dim() == 0 if is_plain(other) else other != 0
            factor, scaled = recipes.write(other) if is_number else None, _from_outputs(user, graph, recipes)
            if factor and scaled:
                return replace(scaled, value=Operation(_INVERSES[name], (scaled.value, factor.value), {}))
    return None
