"""Run a host model whose sizes vary with every argument against a page that faults."""

import ctypes
import mmap
import os
import traceback

import numpy as np

from tensorize.sizes import value_of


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
    arrays = [inputs[spec.name] for spec in model.inputs]
    sizes = model._sizes_of(arrays)
    arrays.append(np.array([sizes[x] for x in artifact.plan.variation.symbols], "int32"))
    for at_end in (False, True):
        memory = {}
        for step in artifact.plan.steps:
            for region, at, nbytes in step.arguments:
                if (region, at) not in memory:
                    memory[region, at] = block = guarded(value_of(nbytes, sizes), at_end)
                    if region == "input":
                        block[:] = arrays[at].reshape(-1).view("uint8")
                    elif region == "weights":
                        block[:] = artifact.weights[at : at + nbytes]
            table = np.array([memory[x[:2]].ctypes.data for x in step.arguments], "uint64")
            kernel = getattr(model._executor._library, step.kernel)
            assert not kernel(ctypes.c_void_p(table.ctypes.data))
        for at, wanted in enumerate(expected.values()):
            assert memory["output", at].tobytes() == wanted.tobytes()


def in_child(function, *arguments):
    if not (child := os.fork()):
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
