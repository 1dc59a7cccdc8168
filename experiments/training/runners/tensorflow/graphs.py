"""What a traced TensorFlow function does, whatever its layers happen to be called."""

import hashlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ....problems.splits import hash_arrays

_OPAQUE = ("PyFunc", "PyFuncStateless", "EagerPyFunc", "ReadFile")


def _nodes(function: Any) -> tuple[Any, dict[str, Any]]:
    definition = function.graph.as_graph_def()
    return definition.node, {f.signature.name: f for f in definition.library.function}


def operations(function: Any) -> set[str]:
    """The kinds of operation in a concrete function and in those that it calls."""
    nodes, library = _nodes(function)
    return {n.op for n in nodes} | {n.op for f in library.values() for n in f.node_def}


def fingerprint(function: Any, variables: list[Any]) -> str | None:
    """A hash of all that a concrete function computes, given the values of these variables.

    It covers custom layers and losses with every global and closure that they read. It is None if
    the function runs Python or uses a resource, such as a lookup table, that it can't see into.
    """
    if operations(function).intersection(_OPAQUE):
        return None
    nodes, library = _nodes(function)
    hasher = hashlib.sha256()
    for line in _describe(nodes, [], [x.name for x in function.outputs], library):
        hasher.update(line)
    known = {id(v.value.handle): i for i, v in enumerate(variables)}
    loose = {id(v.handle): v for v in function.variables}
    for captured in function.captured_inputs:
        if id(captured) in known:
            hasher.update(b"variable %d" % known[id(captured)])
        elif id(captured) in loose or captured.dtype not in (tf.resource, tf.variant):
            hash_arrays([loose.get(id(captured), captured).numpy()], hasher)
        else:
            return None
    return hasher.hexdigest()


def _describe(
    nodes: Any, inputs: list[str], outputs: list[str], library: dict[str, Any]
) -> Iterator[bytes]:
    """The nodes in order, with numbers in place of names."""
    numbers = {name: i for i, name in enumerate([*inputs, *(n.name for n in nodes)])}

    def source(reference: str) -> tuple[int, str]:
        name, _, output = reference.lstrip("^").partition(":")
        return numbers[name], output

    def called(name: str) -> Iterator[bytes]:
        f = library[name]
        returned = [f.ret[x.name] for x in f.signature.output_arg]
        return _describe(f.node_def, [x.name for x in f.signature.input_arg], returned, library)

    for node in nodes:
        data = [source(x) for x in node.input if not x.startswith("^")]
        yield from called(node.op) if node.op in library else [node.op.encode()]
        yield repr(data).encode()
        for name, value in sorted(node.attr.items()):
            functions = [value.func] if value.HasField("func") else value.list.func
            for f in functions:
                yield from called(f.name)
            is_message = (
                node.op == "Const" and node.attr["dtype"].type == tf.string and "ssert" in node.name
            )
            if not (functions or name.startswith("_") or is_message):
                yield name.encode() + value.SerializeToString(deterministic=True)
    yield repr([source(x) for x in outputs]).encode()
