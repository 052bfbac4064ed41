"""What a server needs of a loaded model: calls from many threads, in memory that stays level."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.onnx_graphs import model, node
from support.small_models import small_integers

import tensorize

TABLE, W = small_integers((50, 128)), small_integers((128, 128), seed=1)
SHAPES = {"fixed": [(2, 48)], "varying": [(1, 1), (3, 7), (40, 1), (1, 300), (2, 48), (5, 33)]}


@pytest.fixture(scope="module", params=SHAPES)
def served(request, tmp_path_factory):
    nodes = [node("Gather", "table ids", "x"), node("MatMul", "x w", "a")]
    nodes += [node("Relu", "a", "b"), node("MatMul", "b w")]
    proto = model(nodes, {"ids": np.zeros((2, 48), "int64")}, {"table": TABLE, "w": W})
    if request.param == "varying":
        batch, length = proto.graph.input[0].type.tensor_type.shape.dim
        batch.dim_param, length.dim_param = "batch", "length"
    path = tmp_path_factory.mktemp("served") / "model.tzm"
    tensorize.compile(proto).save(path)
    return path, SHAPES[request.param]


def test_each_thread_gets_its_own_answer_or_its_own_error(served):
    path, shapes = served
    rows = np.maximum(TABLE @ W, 0) @ W

    def call(loaded, number):
        ids = np.random.default_rng(number).integers(0, 50, shapes[number % len(shapes)])
        if number % 7:
            return np.array_equal(loaded.run({"ids": ids})["Y"], rows[ids])
        ids[0, 0] = 100 + number
        with pytest.raises(tensorize.TensorizeError, match=f"index {100 + number},"):
            loaded.run({"ids": ids})
        return True

    for _ in range(3):  # the first calls race to load the code, and to make room
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(call, [tensorize.load(path, threads=2)] * 200, range(200)))


def test_copies_run_by_themselves(served):
    path, shapes = served
    loaded, inputs = tensorize.load(path, threads=3), {"ids": np.ones(shapes[-1], "int64")}
    answer = loaded.run(inputs)["Y"]
    copies = [copy.copy(loaded), copy.deepcopy(loaded)]
    copies += [pickle.loads(pickle.dumps(loaded, protocol)) for protocol in (2, 5)]
    del loaded
    for other in copies:
        np.testing.assert_array_equal(other.run(inputs)["Y"], answer)
        assert other.threads == 3 and not other._artifact.weights.ctypes.data % 64
    code = "import pickle, sys; m, x = pickle.load(sys.stdin.buffer); print(m.run(x)['Y'].sum())"
    said = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps((other, inputs))
    )
    assert np.float32(said) == answer.sum()


def test_a_prepared_backend_is_pickled():
    prepared = tensorize.backend.prepare(model([node("Neg", "X")], {"X": [2]}))
    (result,) = pickle.loads(pickle.dumps(prepared)).run([np.ones(2, "float32")])
    assert result.tolist() == [-1, -1]


# Each round has new threads, and calls that fail. What malloc has lent counts memory untouched too.
LEVELS = """if True:
    import ast, ctypes, gc, sys, numpy as np, tensorize
    from concurrent.futures import ThreadPoolExecutor
    from contextlib import suppress
    class Usage(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f lent g h".split()]
    (usage := ctypes.CDLL(None).mallinfo2).restype = Usage
    loaded, shapes = tensorize.load(sys.argv[1], threads=1), ast.literal_eval(sys.argv[2])
    def call(number):
        batch, length = shapes[number % len(shapes)]
        length -= number % length if len(shapes) > 1 else 0
        with suppress(tensorize.TensorizeError):
            loaded.run({"ids": np.full((batch, length), number % 55)})
    for start in range(0, 1800, 300):
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(call, range(start, start + 300)))
            list(pool.map(call, range(len(shapes))))
        gc.collect()
        print(usage().mapped + usage().lent, sys.getallocatedblocks())
"""


def test_memory_does_not_grow_from_call_to_call(served):
    command = [sys.executable, "-c", LEVELS, *map(str, served)]
    lines = subprocess.check_output(command, text=True).splitlines()
    levels = np.array([line.split() for line in lines], int)
    bytes_added, objects_added = levels[-1] - levels[1]
    assert bytes_added < 1200 * 32 and objects_added < 1200 / 2, levels
