"""Inline the calls between Relax functions.

TVM's own inliner gives a callee's symbolic sizes fresh variables that nothing defines, so every
shape that is written in terms of them is lost. Binding the callee's parameters infers them.
"""

from typing import Any

import tvm
from tvm import IRModule, relax


def inline_calls(module: IRModule) -> relax.Function:
    """`main`, with no call to another Relax function. No function may be recursive."""
    called = relax.analysis.all_global_vars(module["main"])
    if not any(isinstance(module[var], relax.Function) for var in called):
        return module["main"]
    module = relax.transform.ToNonDataflow()(module)  # so that any binding can stand in any block
    return _Inliner(module).visit_expr(module["main"])


@relax.expr_functor.mutator
class _Inliner(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        callee = self.builder_.get()[call.op] if isinstance(call.op, tvm.ir.GlobalVar) else None
        if not isinstance(callee, relax.Function):
            return call
        callee = relax.utils.copy_with_new_vars(callee)
        body = callee.bind_params(dict(zip(callee.params, call.args, strict=True))).body
        for block in body.blocks:
            for binding in block.bindings:
                self.visit_binding(binding)
        return self.visit_expr(body.body)
