"""What a kernel whose extents vary needs: its likeness at typical sizes, and the real sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import s_tir, tirx

from tensorize.graph.mapping import Roles
from tensorize.kernels.kernel import Code, Kernel, Sizes
from tensorize.sizes import Symbol, is_fixed, largest, symbols_in, typical
from tensorize.support.integers import SIZE_TYPE
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    cast,
    dtype_of,
    index,
    load,
    new_buffer,
    rewrite,
    shape_of,
    size_of,
    sizes_in,
)

# No tensor has more elements.
MOST_ELEMENTS = 1 << 44


def symbols_of(kernel: Kernel) -> list[Symbol]:
    """In an order that is the same for kernels that differ only in their buffers."""
    extents = [x.extent for stage in kernel.stages for x in (*kernel.rows, *stage.all_axes)]
    extents += map(size_of, kernel.parameters)
    values = [[*stage.expressions, *stage.indices] for stage in kernel.stages]
    return sizes_in([[index(x) for x in extents if not is_fixed(x)], values])


def at_typical_sizes(kernel: Kernel) -> Kernel:
    """For a kernel with a mapping: what its configuration is chosen and recorded for."""
    if not (symbols := symbols_of(kernel)):
        return kernel
    assert kernel.mapping
    (stage,), roles = kernel.stages, kernel.mapping.roles
    values: dict[Any, Any] = {index(symbol.size): symbol.typical for symbol in symbols}
    for x in kernel.parameters:
        if not is_fixed(size_of(x)):
            values[x] = new_buffer([typical(size_of(x))], dtype_of(x), x.name)
    fixed = {x.var: Axis(x.var, max(1, typical(x.extent))) for x in stage.all_axes}
    values |= {var: 0 for var, axis in fixed.items() if axis.extent == 1}

    def axes(among: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(fixed[x.var] for x in among if fixed[x.var].extent > 1)

    likeness = replace(stage, output=values.get(stage.output, stage.output), axes=axes(stage.axes))
    likeness = likeness.with_reduction(axes=axes(stage.reduced))
    classes = Roles(*map(axes, roles.classes.values()))
    return replace(
        kernel,
        stages=(likeness.substituted(values).simplified(),),
        parameters=tuple(values.get(x, x) for x in kernel.parameters),
        mapping=replace(kernel.mapping, roles=classes),
    )


def with_sizes(code: Code, symbols: Sequence[Symbol]) -> Code:
    """The same code with one more parameter, from which it reads the sizes that it uses."""
    function = code.function
    varying = [x for x in function.params if not is_fixed(size_of(x))]
    used = {*sizes_in(function.body), *symbols_in(n for x in varying for n in shape_of(x))}
    if not used:
        return code
    table, start = new_buffer([len(symbols)], SIZE_TYPE, "sizes"), []
    for at, symbol in enumerate(symbols):
        if symbol in used:
            given = tirx.Var("given", SIZE_TYPE)
            # The run has checked its bounds. Saying so spares the code for negative operands.
            size = tirx.Min(tirx.Max(cast("int64", given), index(symbol.low)), index(symbol.high))
            start += [tirx.Bind(given, load(table, [at])), tirx.Bind(index(symbol.size), size)]
    # A parameter's shape cannot hold what is read only later.
    flat = {x: _as_long_as_may_be(x) for x in varying}
    views = [x for x in varying if len(shape_of(x)) > 1]
    start += [tirx.DeclBuffer(x, data=flat[x].data) for x in views]
    direct = {x: flat[x] for x in varying if x not in set(views)}
    body = rewrite(function.body, tirx.Var, lambda x: direct.get(x, x))
    parameters = [*(flat.get(x, x) for x in function.params), table]
    function = tirx.PrimFunc(parameters, _starting_with(start, body), attrs=function.attrs)
    return replace(code, function=function, arguments=(*code.arguments, Sizes()))


def _as_long_as_may_be(buffer: Buffer) -> Buffer:
    return new_buffer([min(largest(size_of(buffer)), MOST_ELEMENTS)], dtype_of(buffer), buffer.name)


def _starting_with(start: list[Any], body: Any) -> Any:
    """Inside the root block, and on a GPU inside the launch."""
    if isinstance(body, s_tir.SBlockRealize) and body.block.name_hint == "root":
        root = s_tir.SBlock([], [], [], "root", _starting_with(start, body.block.body))
        return s_tir.SBlockRealize([], True, root)
    if isinstance(body, tirx.For) and body.kind == tirx.ForKind.THREAD_BINDING:
        inside = _starting_with(start, body.body)
        return tirx.For(
            body.loop_var, body.min, body.extent, body.kind, inside, body.thread_binding
        )
    return tirx.stmt_seq(*start, body)
