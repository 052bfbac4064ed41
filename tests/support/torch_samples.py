"""PyTorch's own samples of its operators, through the backend of torch.compile."""

import warnings

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tensorize.dynamo.graphs import CompiledGraph
from tensorize.dynamo.partition import Partition, mutates
from tensorize.frontend.torch.operators import CLAIMED, decompositions

INFOS = {"_".join(filter(None, (x.name, x.variant_test_name))): x for x in op_db}
# PyTorch leaves their results, or the order in them, open.
UNDEFINED = (
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "nn.functional.max_unpool1d", "nn.functional.max_unpool2d"),
    *("nn.functional.max_unpool3d", "as_strided_partial_views"),
)
# Equal elements may come in any order.
TIED = ("topk", "sort", "argsort")
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-7}


class Case:
    """Several samples of one operator, as one function of their tensors."""

    def __init__(self, info, samples):
        self.info, self.samples = info, samples
        self._leaves, self._spec = pytree.tree_flatten(
            [(x.input, x.args, x.kwargs) for x in samples]
        )
        self.tensors = [x for x in self._leaves if isinstance(x, torch.Tensor)]

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        calls = pytree.tree_unflatten(leaves, self._spec)
        results = [self.info.op(first, *others, **named) for first, others, named in calls]
        return [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]

    def traced(self):
        def trace(function):
            functional = torch.func.functionalize(function)
            return make_fx(functional, decompositions(), tracing_mode="fake")(*self.copies())

        graph = trace(self)  # a composite operator may leave steps that are in place
        return trace(graph) if any(map(mutates, graph.graph.nodes)) else graph

    def copies(self):
        return [x.clone() if x.is_contiguous() else x.detach() for x in self.tensors]


def _is_ours(case):
    try:
        graph = case.traced()
    except Exception:  # PyTorch cannot trace it either
        return False
    # The samples seed each call, which a graph does not.
    others = (x.target for x in graph.graph.nodes if x.target not in CLAIMED)
    is_random = any(torch.Tag.nondeterministic_seeded in getattr(x, "tags", ()) for x in others)
    return not is_random and bool(Partition(graph, ()).segments)


def assert_agrees(name, dtype, most):
    """Gives the claimed operators that were compiled. Up to `most` samples are spread over all."""
    info = INFOS[name]
    if "grid_sample" in name and dtype.itemsize == 2:  # eager rounds the coordinates to 16 bits
        return set()
    if info.name in UNDEFINED or name in UNDEFINED or dtype not in info.supported_dtypes("cpu"):
        return set()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype))
        chosen = samples[::-1][:: -(-len(samples) // most) or 1]
        if not (chosen := [x for x in chosen if _is_ours(Case(info, [x]))]):
            return set()
        case = Case(info, chosen)
        graph = case.traced()
    compiled = CompiledGraph(graph, (), {})
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        warnings.filterwarnings("error", ".* in PyTorch")
        torch.manual_seed(0)
        got = compiled(case.copies())
        torch.manual_seed(0)
        wanted = case(*case.copies())
    for at, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if not (info.name in TIED and theirs.dtype == torch.int64 and dtype != torch.float32):
            _assert_close(ours, theirs, dtype, f"result {at} of {name}")
    segments = Partition(graph, compiled._refused).segments
    return {x.target for segment in segments for x in segment.nodes} & CLAIMED


def _assert_close(ours, theirs, dtype, label):
    """A sum that cancels keeps the error of its terms, which are as large as other results."""
    tolerance = (
        max(TOLERANCES.get(x, 0) for x in (dtype, theirs.dtype)) * theirs.is_floating_point()
    )
    if not theirs.is_floating_point():
        return torch.testing.assert_close(ours, theirs, msg=lambda x: f"{label}: {x}")
    finite = theirs.to_dense().double().nan_to_num(0, 0, 0).abs()
    usual = max(finite.median().item(), 1) if finite.numel() else 1
    limits = {"rtol": tolerance, "atol": tolerance * usual, "equal_nan": True}
    torch.testing.assert_close(ours, theirs, **limits, msg=lambda x: f"{label}: {x}")
