"""A function of tensors as a graph of torch's operations, and that graph compiled."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Flat: TypeAlias = Callable[..., Sequence[Tensor]]


def traced(function: Flat, inputs: Sequence[Tensor]) -> Any:
    """The operations of `function` that depend on its inputs. The others are done once, now."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # A model may test its data, which are constants. A test of an input is refused below.
    graph = make_fx(lambda *values: function(*values), _error_on_data_dependent_ops=False)(*inputs)
    schemas = (getattr(node.target, "_schema", None) for node in graph.graph.nodes)
    if any(schema and schema.is_mutable for schema in schemas):
        # What is changed in place would look constant.
        pure = torch.func.functionalize(graph)
        graph = make_fx(pure, _error_on_data_dependent_ops=False)(*inputs)

    interpreter, varying = torch.fx.Interpreter(graph), set[torch.fx.Node]()
    for node in list(graph.graph.nodes):
        if node.op not in ("placeholder", "output") and varying.isdisjoint(node.all_input_nodes):
            interpreter.env[node] = interpreter.run_node(node)
            continue
        varying.add(node)
        if torch.Tag.data_dependent_output in getattr(node.target, "tags", ()):
            raise ValueError("it branches on a drawn value")
    for node, value in interpreter.env.items():
        if (
            isinstance(value, Tensor)
            and node.op != "get_attr"
            and not varying.isdisjoint(node.users)
        ):
            graph.register_buffer(name := f"constant_{node.name}", value.detach())
            with graph.graph.inserting_before(node):
                node.replace_all_uses_with(graph.graph.get_attr(name), propagate_meta=True)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def compiled(graph: Any, inputs: Sequence[Tensor]) -> Flat:
    from torch._inductor import compile as compile_graph

    function: Any = compile_graph(graph, list(inputs), options={"compile_threads": 1})
    return function  # type: ignore[no-any-return]
