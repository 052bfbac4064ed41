"""Store attention's result with its heads side by side, where its reader joins them."""

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.reads import reads_of
from tensorize.tir.expressions import Buffer, Expr, dtype_of, load, new_buffer, shape_of, vars_in


def join_heads(graph: Graph) -> None:
    """The projection that follows then reads its rows where they lie."""
    readers, results = graph.readers(), graph.results
    moved: dict[Buffer, tuple[Buffer, list[int]]] = {}
    for node in (x for x in graph.stages if x.softmax and x.output not in results):
        stages = [x for x in readers[node.output] if isinstance(x, Stage)]
        if not stages or len(stages) < len(readers[node.output]):
            continue
        read = reads_of(stages[0], node.output)[0]
        columns = vars_in(read.indices[-1])
        joined = [bool(vars_in(at) & columns) for at in read.indices]
        order, shape = sorted(range(len(joined)), key=joined.__getitem__), shape_of(node.output)
        buffer = new_buffer([shape[d] for d in order], dtype_of(node.output), node.output.name)
        moved[node.output] = buffer, order

    def access(read: Expr) -> Expr:
        if read.source not in moved:
            return read
        buffer, order = moved[read.source]
        return load(buffer, [read.indices[d] for d in order])

    graph.rewrite(lambda x: x.map_accesses(access) if moved.keys() & {x.output, *x.reads} else x)
