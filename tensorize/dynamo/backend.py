"""What `torch.compile(module, backend="tensorize")` calls, for each graph that it captures."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves

from tensorize.dynamo.graphs import CompiledGraph
from tensorize.frontend.torch.operators import decompositions
from tensorize.graph.policy import Policy
from tensorize.support.errors import TensorizeError, did_you_mean

_OF_POLICY = ("precision", "keep_precision", "instruction", "weights")
OPTIONS = (*_OF_POLICY, "target", "db", "emulate")


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`mode` names settings of Inductor's, which have no like here."""
    options = dict(options or {})
    for name in options.keys() - set(OPTIONS):
        raise TensorizeError(
            f"tensorize has no option '{name}'.{did_you_mean(str(name), OPTIONS)} "
            f"Its options are {', '.join(OPTIONS)}."
        )
    Policy.parse(**{"precision": "keep"} | {x: options[x] for x in _OF_POLICY if x in options})
    results = tree_leaves(
        [x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes]
    )
    if any(getattr(x, "requires_grad", False) and x.grad_fn for x in results):
        warnings.warn(
            "This call needs gradients, so it runs in PyTorch. For inference, call the module "
            "under torch.no_grad().",
            stacklevel=1,
        )
        return module.forward
    return aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        inference_compiler=functools.partial(_compiled, options),
        decompositions=decompositions(),
    )(module, example_inputs)


def _compiled(options: Mapping[str, Any], module: torch.fx.GraphModule, _: Any) -> CompiledGraph:
    known = torch._guards.TracingContext.get().fw_metadata
    assert known is not None
    weights = set(known.static_input_indices) - set(known.mutated_inp_runtime_indices)
    return CompiledGraph(module, weights, options)
