"""Run a host model whose sizes vary with every argument against a page that faults."""

import ctypes
import mmap
import os
import traceback
from dataclasses import replace

import numpy as np

from tensorize.runtime.artifact import Plan
from tensorize.runtime.cpu import CpuExecutor
from tensorize.runtime.model import launch_of
from tensorize.runtime.program import Follower
from tensorize.runtime.steps import Place
from tensorize.sizes import value_of
from tensorize.sizes.tensors import TensorSpec


def guarded(nbytes, at_end):
    pages = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), "uint8")
    for start in (0, mmap.PAGESIZE + pages):
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(block.ctypes.data + start), mmap.PAGESIZE, 0
        )
    return block[mmap.PAGESIZE + (pages - nbytes) * at_end :][:nbytes]


def run_between_guard_pages(model, inputs):
    expected, artifact = model.run(inputs), model._artifact
    plan, arrays = artifact.plan, [inputs[spec.name] for spec in model.inputs]
    sizes, symbols = launch_of(model, inputs).sizes, (plan.flow or plan.variation).symbols
    for at_end in (False, True):
        starts = [sizes[x] if x in plan.variation.symbols else max(x.low, 0) for x in symbols]
        table = np.array([*starts, *(x.high for x in symbols), 0, 0, 0], "int32")
        memory = {
            ("input", at): x.reshape(-1).view("uint8") for at, x in enumerate([*arrays, table])
        }

        def launch(steps, table=table, memory=memory, at_end=at_end):
            for step in plan.steps[slice(*steps)]:
                values = dict(zip(symbols, table.tolist(), strict=False))
                _launch(model, step, values, memory, at_end)

        Follower(plan)(
            [table], launch, lambda x, memory=memory: memory[x[:2]][:8].view("i8").item()
        )
        for at, wanted in enumerate(expected.values()):
            assert memory["output", at][: wanted.nbytes].tobytes() == wanted.tobytes()


def _launch(model, step, sizes, memory, at_end):
    """On copies that are exactly as long as its arguments are now."""
    blocks = {}
    for region, at, nbytes in sorted(step.arguments, key=lambda x: value_of(x.nbytes, sizes)):
        blocks[region, at] = block = guarded(max(value_of(nbytes, sizes), 0), at_end)
        held = model._artifact.weights[at:] if region == "weights" else memory.get((region, at), [])
        block[: len(held)] = held[: len(block)]
    places = tuple(Place("input", list(blocks).index(x[:2]), 0) for x in step.arguments)
    specs = (TensorSpec("", (0,), "uint8"),) * len(blocks)
    alone = Plan("", "cpu", specs, (), 0, (step._replace(arguments=places),), (), (), {})
    executor = CpuExecutor(replace(model._artifact, plan=alone), model._executor._library, 2)
    executor.run(list(blocks.values()), [])
    for name, block in blocks.items():
        if name[0] not in ("input", "weights"):
            memory[name] = np.concatenate([block, memory.get(name, block)[len(block) :]])


def in_child(function, *arguments):
    if not (child := os.fork()):
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
