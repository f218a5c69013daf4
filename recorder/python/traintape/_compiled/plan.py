"""What there is to record in a graph. It is worked out once, while the graph is compiled."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from traintape._compiled import inductor
from traintape._compiled.layers import Kind, LayerFinder, PlannedLayer
from traintape._compiled.losses import PlannedLoss, losses_in
from traintape._compiled.recipes import RecipeWriter
from traintape._compiled.traced import TracedGraph, operation


@dataclass(slots=True, eq=False)
class Plan:
    layers: list[PlannedLayer]
    losses: list[PlannedLoss]
    #: The positions of the inputs that the program gives to the model, as opposed to its weights or the targets.
    model_inputs: list[int]
    #: False if the graph itself switches gradients off for all its layers.
    allows_gradients: bool
    misses_a_layer: bool
    #: Why the layers' tensors are not read. None if they are.
    why_untapped: str | None = None


def plan_for(module: GraphModule, variables: Sequence[str]) -> Plan:
    """Also tags the layers' nodes for Inductor. `variables` are those of the traced function, its arguments first."""
    graph = TracedGraph(module)
    recipes = RecipeWriter(graph)
    finder = LayerFinder(graph, recipes)
    layers = finder.all()
    numbers = {node: at for at, (node, layer) in enumerate(layers.items()) if layer.kind is not Kind.EMBEDDING}
    for node, number in numbers.items():
        inductor.tag(node, number)
    products = {node: number for node, number in numbers.items() if layers[node].kind is not Kind.ATTENTION}
    return Plan(
        list(layers.values()),
        losses_in(graph, recipes, products),
        _model_inputs(graph, layers, variables),
        _allows_gradients(graph, layers),
        finder.misses_a_layer(layers),
    )


def _model_inputs(graph: TracedGraph, layers: dict[Node, PlannedLayer], variables: Sequence[str]) -> list[int]:
    order = {name: at for at, name in enumerate(variables)}
    named = {node: graph.variable_of(node) for node in graph.ancestors(layers) if node in graph.inputs}
    places = [(order.get(name, len(order)), graph.inputs[node]) for node, name in named.items() if name]
    return [position for _, position in sorted(places)]


def _allows_gradients(graph: TracedGraph, layers: dict[Node, PlannedLayer]) -> bool:
    is_enabled = True
    for node in graph.nodes:
        if (operation(node) or "").endswith("set_grad_enabled"):
            is_enabled = node.args[0] is not False
        elif node in layers and is_enabled:
            return True
    return not layers
