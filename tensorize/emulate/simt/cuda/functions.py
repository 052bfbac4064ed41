"""Turn a kernel's statements into steps, with its branches resolved and its calls inlined."""

from __future__ import annotations

from tensorize.emulate.simt.cuda.builder import Address, Builder, Names, Step, Target, Targets
from tensorize.emulate.simt.cuda.instruction import Instruction
from tensorize.emulate.simt.cuda.opcodes import lower
from tensorize.emulate.simt.cuda.spaces import Space
from tensorize.emulate.simt.cuda.syntax import (
    Function,
    Label,
    PtxError,
    Scope,
    Statement,
    declarations,
    shortened,
    split,
)

MOST_CALLS = 8
_IGNORED = (".pragma", ".callprototype", ".calltargets")


def lower_kernel(builder: Builder, kernel: Function) -> list[tuple[int, int]]:
    """Returns the offset and the size of each parameter."""
    assert kernel.body is not None
    builder.scopes, layout = [Names(), Names()], []
    for parameter in kernel.parameters:
        offset = builder.frames["param"].add(parameter)
        place = Address(Space.PARAMETER, builder.constant(0), offset)
        builder.scopes[-1].symbols[parameter.name] = place
        layout.append((offset, parameter.nbytes or 0))
    _lower_scope(builder, kernel.body)
    builder.add(Step("exit", kernel.line, [], [], []))
    return layout


def _lower_scope(builder: Builder, scope: Scope) -> None:
    builder.scopes.append(names := Names())
    for item, after in zip(scope.items, [*scope.items[1:], None], strict=False):
        if not isinstance(item, Label):
            continue
        if item.name in names.symbols:
            raise PtxError(f"the label {shortened(item.name)} is defined twice", item.line)
        _, is_list, listed = (
            after.text.partition(".branchtargets") if isinstance(after, Statement) else ("",) * 3
        )
        names.symbols[item.name] = Targets(split(listed)) if is_list else builder.label()
    labels = dict(names.symbols)
    for item in scope.items:
        if isinstance(item, Scope):
            _lower_scope(builder, item)
        elif isinstance(item, Statement):
            try:
                _lower_statement(builder, item)
            except PtxError as error:
                error.line = error.line or item.line
                raise
        elif isinstance(label := labels[item.name], Target):
            builder.add(label)
    builder.scopes.pop()


def _lower_statement(builder: Builder, statement: Statement) -> None:
    if statement.text.startswith((*_IGNORED, ".branchtargets")):
        return
    if statement.text.startswith("."):
        return builder.declare(declarations(statement.text, statement.line))
    x = Instruction(builder, statement.text, statement.line)
    _FLOW.get(x.name, lower)(x)
    x.finish()


def _branch(x: Instruction) -> None:
    x.drop("uni")
    if x.name == "bra":
        return x.emit("jump", options=x.target(x.next()))
    x.need("idx")
    index, listed = x.source(), x.builder.find(x.next())
    if not isinstance(listed, Targets) or not listed.names:
        raise x.malformed("needs a list of targets")
    return x.emit("choose", (), [index], [x.target(name).number for name in listed.names])


def _leave(x: Instruction) -> None:
    x.drop("uni")
    returns = x.builder.returns if x.name == "ret" else []
    x.emit("jump", options=returns[-1]) if returns else x.emit("exit")


def _listed(x: Instruction) -> list[str]:
    return split(x.next()[1:-1]) if x.peek()[:1] + x.peek()[-1:] == "()" else []


def _call(x: Instruction) -> None:
    x.drop("uni")
    builder, results, name, arguments = x.builder, _listed(x), x.next(), _listed(x)
    function = builder.module.functions.get(name)
    if name in ("vprintf", "__assertfail"):
        return x.emit("trap") if name == "__assertfail" else None
    if (
        function is None
        or function.body is None
        or function.is_kernel
        or len(builder.returns) == MOST_CALLS
    ):
        what = (
            f"the emulator cannot call {shortened(name)}: it is indirect, recursive or not defined"
        )
        raise PtxError(what, is_unknown=True)
    if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        raise x.malformed(f"gives {shortened(name)} another number of arguments than it takes")
    end, names = builder.label(), Names()
    if x.guard is not None:
        builder.add(Step("jump", x.line, [], [], [end.number], x.guard, not x.is_negated))
        x.guard = None
    for formal, actual in zip(
        function.results + function.parameters, results + arguments, strict=True
    ):
        if formal.space != "reg":
            names.symbols[formal.name] = builder.find(actual)
        elif formal in function.results:
            names.symbols[formal.name] = x.register(actual)
        else:
            names.symbols[formal.name] = own = builder.register()
            x.put(own, x.read(actual, formal.kind))
    outer, builder.scopes = builder.scopes, [builder.scopes[0], names]
    builder.returns.append(end)
    _lower_scope(builder, function.body)
    builder.scopes = outer
    return builder.add(builder.returns.pop())


_FLOW = {"bra": _branch, "brx": _branch, "ret": _leave, "exit": _leave, "call": _call}
