"""Puts a tap after each layer's matrix product or convolution in the code that Inductor generates.

Inductor leaves those to a library, so their operands and results are in memory anyway. A tap is one line of the
Python function that launches the kernels, and is written after all fusion and scheduling is done. So the kernels are
those of an unrecorded run, and so are the bits. An operator in the graph would change how Inductor fuses.
"""

import contextlib
import functools
import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from traintape import _torch
from traintape._compiled import taps
from traintape._runtime.imports import ImportWatch
from traintape._runtime.patches import wrap_in_compiler

_ENTRY = "torch._inductor.compile_fx"
#: The compiler copies a node's `meta["custom"]` to all that it makes of the node, in the backward graph too.
_TAG, _SUMMANDS = "traintape", "traintape_summands"
#: A setting whose values go into the keys of the compile caches, and nowhere else. `cache_key_tag` would also hide the
#: results of autotuning, and other block sizes give other bits.
_CACHE_KEYS = "unsafe_marked_cacheable_functions"

_IMPORT = f"import {taps.__name__} as traintape_taps"
_ON_PRODUCT = "if traintape_taps.forward: traintape_taps.product({layer}, {left}, {right}, {result}, {has_addend})"
_ON_INPUT = "if traintape_taps.forward: traintape_taps.product({layer}, {left})"
#: By which factor is the gradient.
_ON_GRADIENT = [
    "if traintape_taps.backward: traintape_taps.gradient({layer}, {left})",
    "if traintape_taps.backward: traintape_taps.gradient({layer}, {right})",
]

_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
#: For each library call, where its two factors begin among its inputs.
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "bias_addmm": 1, "convolution": 0, "convolution_backward": 0}

OTHER_BACKEND = "only torch.compile's default backend, Inductor, shows them"
_OLD_PYTORCH = "this version of PyTorch does not show them"
_CUDA_GRAPHS = 'CUDA graphs replay them unseen; use a mode without, such as "default"'
_NO_PYTHON = "Inductor's cpp_wrapper and fx_wrapper hide them"


def tag(node: Node, layer: int) -> None:
    node.meta["custom"] = {**(node.meta.get("custom") or {}), _TAG: (layer,)}


def _tags(node: Node, key: str = _TAG) -> tuple[int, ...]:
    return tuple((node.meta.get("custom") or {}).get(key, ()))


def why_untapped(setting: Callable[[str], Any], inputs: Sequence[Any]) -> str | None:
    if setting(_CACHE_KEYS) is None:
        return _OLD_PYTORCH
    if setting("cpp_wrapper") or setting("fx_wrapper"):
        return _NO_PYTHON
    # A replay runs no Python. And in the warm-up, memory that a tap takes would lie in the graph's own pool.
    return _CUDA_GRAPHS if setting("triton.cudagraphs") and _is_on_a_device(inputs) else None


def _is_on_a_device(inputs: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and not value.is_cpu for value in inputs)


class Tapping:
    """While it is entered, the graphs that this thread gives to Inductor get their taps."""

    def __init__(self) -> None:
        self.why_not: str | None = OTHER_BACKEND
        self._thread, self._is_inside = threading.get_ident(), False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Importing Inductor takes seconds, and another backend does without it.
            watch = ImportWatch(
                [_ENTRY], lambda entry: stack.enter_context(_wrapped(entry, "compile_fx", self._compile))
            )
            stack.callback(watch.stop)
            yield

    def _compile(self, compile_fx: Callable[..., Any], module: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or self._thread != threading.get_ident() or args:
            return compile_fx(module, inputs, *args, **kwargs)
        patches = kwargs.get("config_patches") or {}
        self.why_not = why_untapped(functools.partial(_setting, patches), inputs)
        if self.why_not is None:
            # The backward graph is compiled later, through this same function, even if the recording has ended.
            inner = kwargs.get("inner_compile") or _torch.find(_ENTRY, "compile_fx_inner")
            kwargs["inner_compile"] = functools.partial(_compile_with_taps, inner)
            kwargs["config_patches"] = {**patches, **_own_cache_keys(module, patches)}
        self._is_inside = True  # It calls itself.
        try:
            return compile_fx(module, inputs, **kwargs)
        finally:
            self._is_inside = False


def _setting(patches: Mapping[str, Any], name: str) -> Any:
    return patches[name] if name in patches else _torch.find("torch._inductor.config", name)


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    undo = wrap_in_compiler(owner, name, wrapper)
    try:
        yield
    finally:
        undo()


@functools.cache
def _own_source() -> bytes:
    """Another version of this file may write other taps."""
    return Path(__file__).read_bytes()


def _own_cache_keys(module: GraphModule, patches: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps code with taps apart from code without, and from the same code with other layers tagged."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    tags = [_tags(node) for graph in graphs for node in graph.nodes]
    digest = hashlib.sha256(repr(tags).encode() + _own_source())
    return {_CACHE_KEYS: {**_setting(patches, _CACHE_KEYS), _TAG: digest.hexdigest()}}


def _compile_with_taps(compile_inner: Callable[..., Any], module: GraphModule, inputs: Any, **kwargs: Any) -> Any:
    """Compiles one forward or backward graph."""
    if kwargs.get("cudagraphs") and _is_on_a_device(inputs):  # An annotation can switch them on for one graph.
        return compile_inner(module, inputs, **kwargs)
    _tag_sums(module.graph)
    writer = _TapWriter(bool(kwargs.get("is_backward")))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_torch.find("torch._inductor.config", "patch")(_own_cache_keys(module, {})))
        for name in ("ExternKernelOut", "ExternKernelAlloc", "FallbackKernel"):
            if kind := _torch.find("torch._inductor.ir", name):
                stack.enter_context(_wrapped(kind, "codegen", writer.after_kernel))
        return compile_inner(module, inputs, **kwargs)


class _TapWriter:
    def __init__(self, is_backward: bool) -> None:
        self._is_backward, self._thread = is_backward, threading.get_ident()
        #: By graph, the nodes to tap. Each has its layer, and the line to write.
        self._sites: dict[Graph, dict[Node, tuple[int, str]]] = {}
        self._wrappers: list[Any] = []
        self._tapped: set[int] = set()

    def after_kernel(self, generate: Callable[..., Any], kernel: Any, wrapper: Any) -> Any:
        result = generate(kernel, wrapper)
        # A subgraph's function has no imports of its own.
        if self._thread == threading.get_ident() and getattr(wrapper, "parent_wrapper", None) is None:
            # Compiling must go on. A layer without its tap is reported when the graph runs.
            with contextlib.suppress(Exception):
                self._write(kernel, wrapper)
        return result

    def _write(self, kernel: Any, wrapper: Any) -> None:
        name = kernel.get_kernel_name().removesuffix(".default").rpartition(".")[2]
        # A kernel that autotuning has chosen is made after its node was lowered.
        node = next((node for node in (kernel.fx_node, kernel.origin_node) if node and _is_product(node)), None)
        if name not in _FIRST_FACTOR or node is None:
            return
        if node.graph not in self._sites:
            self._sites[node.graph] = (_backward_sites if self._is_backward else _forward_sites)(node.graph)
        if node not in self._sites[node.graph]:
            return
        layer, template = self._sites[node.graph][node]
        # The earliest, so that the gradients' rows are in the order in which a NaN would spread.
        if self._is_backward and layer in self._tapped:
            return
        self._tapped.add(layer)
        left, right = (own.codegen_reference() for own in kernel.inputs[_FIRST_FACTOR[name] :][:2])
        result, has_addend = kernel.get_name(), len(kernel.inputs) > 2
        line = template.format(layer=layer, left=left, right=right, result=result, has_addend=has_addend)
        if wrapper not in self._wrappers:
            wrapper.header.writeline(_IMPORT)
            self._wrappers.append(wrapper)
        wrapper.writeline(line)


def _name(node: Node) -> str | None:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", None)


def _is_product(node: Node) -> bool:
    return _name(node) in _PRODUCTS


def _tag_sums(graph: Graph) -> None:
    """Inductor may fold a sum into the product before it, which then has the sum's tags and not its own."""
    for node in graph.nodes:
        if _name(node) == "add":
            summands = [_beneath_views(summand) for summand in node.all_input_nodes]
            if layers := tuple(layer for own in summands if _name(own) == "mm" for layer in _tags(own)):
                node.meta["custom"] = {**(node.meta.get("custom") or {}), _SUMMANDS: layers}


def _beneath_views(node: Node) -> Node:
    while _name(node) in ("view", "reshape", "permute"):
        node = node.all_input_nodes[0]
    return node


def _products_by_layer(products: list[Node]) -> dict[int, list[Node]]:
    found: dict[int, list[Node]] = defaultdict(list)
    for node in products:
        if tags := _tags(node):
            found[tags[0]].append(node)
    for node in products:
        # Of a sum of two products, one stays apart.
        if not _tags(node) and len(folded := set(_tags(node, _SUMMANDS)) - found.keys()) == 1:
            found[folded.pop()].append(node)
    return found


def _forward_sites(graph: Graph) -> dict[Node, tuple[int, str]]:
    """Each layer's last product. Attention has several, of which the first reads its input."""
    products = _products_by_layer(list(filter(_is_product, graph.nodes)))
    first = {nodes[0]: (layer, _ON_INPUT) for layer, nodes in products.items()}
    return first | {nodes[-1]: (layer, _ON_PRODUCT) for layer, nodes in products.items()}


def _backward_sites(graph: Graph) -> dict[Node, tuple[int, str]]:
    """The products with the gradient at each layer's output. The other factor is a weight or an input."""
    gradients: set[Any] = set()
    #: For each product with a gradient, which factor that is.
    sides: dict[Node, int] = {}
    for node in graph.nodes:
        is_given = node.op == "placeholder" and node.name.startswith("tangents")
        if is_given or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
        if _is_product(node):
            left, right = (factor in gradients for factor in _factors(node))
            if left != right:
                sides[node] = int(right)
    sites: dict[Node, tuple[int, str]] = {}
    sums = {node: _tags(node, _SUMMANDS) for node in sides if not _tags(node)}
    for layer, nodes in _products_by_layer(list(sides)).items():
        nodes += [node for node, summands in sums.items() if layer in summands]
        # Attention's later products have other gradients.
        given = [_beneath_views(_factors(node)[sides[node]]) for node in nodes]
        alike = (node for node, gradient in zip(nodes, given, strict=True) if gradient is given[0])
        sites |= {node: (layer, _ON_GRADIENT[sides[node]]) for node in alike}
    return sites


def _factors(product: Node) -> Any:
    return product.args[_FIRST_FACTOR[_name(product) or ""] :][:2]
