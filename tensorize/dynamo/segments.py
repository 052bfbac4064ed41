"""Compile one segment of a graph, and run it on PyTorch's own memory, threads and stream."""

from __future__ import annotations

import ctypes
import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tensorize import api
from tensorize.dynamo.partition import Call, Segment
from tensorize.frontend.torch.arrays import address_of, memory_of, type_name
from tensorize.frontend.torch.strides import is_dense, memory_order
from tensorize.frontend.torch.symbols import NoFormula, as_symbol, expression_of, extent_of, hint_of
from tensorize.frontend.torch.translate import Translator, nodes_blamed
from tensorize.runtime.cpu import CpuExecutor
from tensorize.runtime.executor import Lent
from tensorize.runtime.gpu.dlpack import DeviceTensor
from tensorize.runtime.model import Model, artifact_of, runner_of
from tensorize.sizes import Symbol
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.parse import parse_target

# Gives an argument as the kernels read it.
Reader = Callable[[Any], DeviceTensor]


class Refused(Exception):
    """These nodes must run in PyTorch."""

    def __init__(self, nodes: set[str]) -> None:
        self.nodes = nodes


def compile_segment(
    segment: Segment,
    sizes: Mapping[Any, Node],
    weights: Mapping[Node, torch.Tensor],
    options: Mapping[str, Any],
) -> Call:
    options = {"target": _target_of(segment.device)} | dict(options)
    parse_target(options["target"])  # a wrong one is no reason to run in PyTorch
    names = {x.name for x in segment.nodes}
    try:
        return _compiled(segment, sizes, weights, options)
    except MissingToolError:
        raise
    except (TensorizeError, NoFormula) as error:
        if not (blamed := nodes_blamed(str(error)) & names):
            warnings.warn(f"{len(names)} operators run in PyTorch. {error}", stacklevel=1)
        raise Refused(blamed or names) from None


def _target_of(device: torch.device) -> str:
    if device.type == "cpu":
        return "host"
    chip = torch.cuda.get_device_properties(device)
    is_amd = torch.version.hip is not None
    return (
        f"rocm:{chip.gcnArchName.partition(':')[0]}"
        if is_amd
        else f"cuda:sm_{chip.major}{chip.minor}"
    )


def _compiled(
    segment: Segment,
    sizes: Mapping[Any, Node],
    weights: Mapping[Node, torch.Tensor],
    options: Mapping[str, Any],
) -> Call:
    fakes = {x: node.meta["val"] for x, node in sizes.items()}
    bounds = {x: fake.node.shape_env.var_to_range[x] for x, fake in fakes.items()}
    symbols = {
        x: as_symbol(str(x), bounds[x], hint_of(fake) or 1)
        for x, fake in fakes.items()
        if bounds[x].lower >= 0
    }
    translator, arguments, readers = Translator(symbols), list[Node](), list[Reader]()
    for node in segment.inputs:
        if node in weights:
            translator.add_weight(node, weights[node])
        else:
            arguments.append(node)
            readers.append(_add_tensor(translator, node, symbols))
    extents = {expression_of(n) for node in arguments for n in node.meta["val"].shape}
    for x, node in ((x, node) for x, node in sizes.items() if x not in extents):
        arguments.append(node)
        if x in symbols:  # only the shape of this input counts
            translator.add_input(None, TensorSpec(str(x), (symbols[x].size,), "uint8"))
            readers.append(functools.partial(_carrying, segment.device))
        else:
            translator.add_input(node, TensorSpec(str(x), (), "int64"))
            readers.append(lambda n: _dense(torch.tensor(n, device=segment.device)))
    translator.add(segment.nodes)
    if translator.refused:
        raise Refused(translator.refused)
    orders = [memory_order(x.meta["val"]) for x in segment.outputs]
    for node, order in zip(segment.outputs, orders, strict=True):
        translator.add_output(node, node.name, order)
    model = api.compile(translator.finish("the graph"), **options)
    return Call(_running(model, segment, readers, orders), arguments)


def _add_tensor(translator: Translator, node: Node, symbols: Mapping[Any, Symbol]) -> Reader:
    fake, order = node.meta["val"], memory_order(node.meta["val"])
    spec = TensorSpec(node.name, (), type_name(fake.dtype))
    # Dynamo has guarded an argument's strides.
    is_guarded = node.op == "placeholder" and all(
        type(n) is int for n in (*fake.shape, *fake.stride())
    )
    if is_guarded and not is_dense(fake):
        span = 1 + sum((n - 1) * step for n, step in zip(fake.shape, fake.stride(), strict=True))
        translator.add_input(node, replace(spec, shape=(span,)), strides=fake.stride())
        return lambda x: DeviceTensor(address_of(x), (span,), span * x.element_size(), x)
    shape = tuple(extent_of(fake.shape[axis], symbols) for axis in order)
    translator.add_input(node, replace(spec, shape=shape), order=order)
    return _dense if order == sorted(order) else lambda x: _dense(x.permute(order))


def _dense(tensor: torch.Tensor) -> DeviceTensor:
    tensor = tensor.contiguous()
    return DeviceTensor(address_of(tensor), tensor.shape, tensor.nbytes, tensor)


def _carrying(device: torch.device, size: int) -> DeviceTensor:
    return _dense(torch.empty(size, dtype=torch.uint8, device=device))


@functools.cache
def _team() -> tuple[int, int] | None:
    """PyTorch's OpenMP, whose threads would otherwise spin on the cores that ours need."""
    library = ctypes.CDLL(torch._C.__file__)
    found = [getattr(library, x, None) for x in ("GOMP_parallel", "omp_get_thread_num")]
    parallel, number = (x and ctypes.cast(x, ctypes.c_void_p).value for x in found)
    return (parallel, number) if parallel and number else None


def _running(
    model: Model, segment: Segment, readers: Sequence[Reader], orders: Sequence[list[int]]
) -> Callable[..., Sequence[torch.Tensor]]:
    runner, device, team = runner_of(model), segment.device, _team()
    is_on_gpu = device.type != "cpu"
    if is_on_gpu and (model.evidence != "hardware" or artifact_of(model).plan.executor == "cpu"):
        raise TensorizeError(f"The tensors are on {device}, which {model.target} is not.")
    takes_addresses = is_on_gpu or isinstance(runner.executor, CpuExecutor)
    makers = [
        _maker(x.meta["val"].dtype, device, [] if at in runner.late else orders[at])
        for at, x in enumerate(segment.outputs)
    ]

    def tensorize(*arguments: Any) -> Sequence[torch.Tensor]:
        results: list[torch.Tensor] = []

        def make(shapes: Sequence[tuple[int, ...]]) -> list[Any]:
            results[:] = map(operator.call, makers, shapes)
            pairs = zip(results, shapes, strict=True)
            made = [DeviceTensor(x.data_ptr(), shape, x.nbytes, x) for x, shape in pairs]
            return made if takes_addresses else _as_arrays(made, model.outputs)

        inputs: list[Any] = list(map(operator.call, readers, arguments))
        inputs = inputs if takes_addresses else _as_arrays(inputs, model.inputs)
        stream = torch.cuda.current_stream(device).cuda_stream if is_on_gpu else None
        done = runner.run(inputs, make, Lent(torch.get_num_threads(), team, stream))
        assert done
        for at in runner.late:
            results[at] = results[at].resize_(done[1][at]).permute(np.argsort(orders[at]).tolist())
        return results

    return tensorize


def _maker(
    dtype: torch.dtype, device: torch.device, order: list[int]
) -> Callable[..., torch.Tensor]:
    """It is given the shape in the order of memory."""
    if order == sorted(order):
        return functools.partial(torch.empty, dtype=dtype, device=device)
    places = np.argsort(order).tolist()
    return lambda shape: torch.empty_permuted(
        [shape[at] for at in places], order, dtype=dtype, device=device
    )


def _as_arrays(tensors: Sequence[DeviceTensor], specs: Sequence[TensorSpec]) -> list[np.ndarray]:
    """For an emulator, or a GPU that is given tensors in host memory."""
    return [
        memory_of(x.owner, x.address, x.nbytes).view(spec.dtype).reshape(tuple(x.shape))
        for x, spec in zip(tensors, specs, strict=True)
    ]
