import tvm
from tvm import tirx

from tensorize.tir.expressions import collect, index, load, new_buffer
from tensorize.workarounds.ramps import with_whole_vectors


def test_flattening_still_splits_a_constant_vector_index():
    source, sums = (new_buffer([8], "float32", name) for name in ("source", "sums"))
    at = [tirx.Ramp(index(4), index(1), 4)]
    body = tirx.stmt_seq(tirx.AllocBuffer(sums), tirx.BufferStore(sums, load(source, at), at))
    module = tvm.IRModule({"main": tirx.PrimFunc([source], body)})
    flattened = tirx.transform.FlattenBuffer()(module)["main"]

    def indices(function):
        return [type(x.indices[0]) for x in collect(function.body, tirx.BufferStore)]

    assert indices(flattened) == [tirx.Add]
    assert indices(with_whole_vectors(flattened)) == [tirx.Ramp]
