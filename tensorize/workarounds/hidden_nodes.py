"""Passes that mishandle one kind of node, which they are shown as a call of an unknown function."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.ir import Call

from tensorize.workarounds.walk import collect, mapped

_DIVISIONS = tirx.FloorDiv, tirx.FloorMod
# For each kind of node, the function that stands for it.
_HIDDEN = {x: f"tensorize.hidden.{x.__name__}" for x in (tirx.Select, tirx.Mul, *_DIVISIONS)}
for _name in _HIDDEN.values():
    tvm.ir.register_op_attr(_name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tvm.ir.register_op_attr(_name, "TVectorizable", True)
    # TVM prints expressions into messages that it then drops, and would warn each time.
    tvm.ir.register_op_attr(_name, "TScriptPrinterName", "hidden")


def without_match_buffers(function: Any) -> Any:
    """LowerMatchBuffer knows no size's sign, and may deduce that a divisor is 0."""
    step = s_tir.transform.LowerMatchBuffer()
    return _past(step, function, tirx.FloorDiv, lambda x: not isinstance(x.b, tirx.IntImm))


def with_flat_buffers(function: Any) -> Any:
    """FlattenBuffer reasons about a `Select`'s condition anew for each choice inside it.

    That takes minutes on a few functions in a row, and gains nothing: both sides are computed.
    It may also fail a check of its own on a division by a sum, such as `2 * size + 1`.
    """

    def is_at_risk(node: Any) -> Any:
        return isinstance(node, tirx.Select) or collect(node.b, (tirx.Add, tirx.Sub))

    return _past(tirx.transform.FlattenBuffer(), function, (tirx.Select, *_DIVISIONS), is_at_risk)


def with_vectors(function: Any) -> Any:
    """VectorizeLoop may visit a product's factors twice, and then refuses a `Let` among them."""
    return _past(tirx.transform.VectorizeLoop(), function, tirx.Mul, lambda x: collect(x, tirx.Let))


def _past(step: Any, function: Any, kind: Any, is_at_risk: Callable[[Any], Any]) -> Any:
    kinds = {name: x for x, name in _HIDDEN.items()}

    def hidden(node: Any) -> Any:
        if not is_at_risk(node):
            return node
        is_choice = isinstance(node, tirx.Select)
        fields = ("condition", "true_value", "false_value") if is_choice else ("a", "b")
        operator = tvm.ir.Op.get(_HIDDEN[type(node)])
        return Call(operator, [getattr(node, field) for field in fields], ret_ty=node.ty)

    def shown(call: Any) -> Any:
        made = kinds.get(getattr(call.op, "name", ""))
        return made(*call.args) if made else call

    function = function.with_body(mapped(function.body, (kind, hidden)))
    function = step(tvm.IRModule({"main": function}))["main"]
    return function.with_body(mapped(function.body, (Call, shown)))
