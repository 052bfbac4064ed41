import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.microsoft_nodes import Draw
from support.onnx_graphs import assert_agrees, by_reference, floats, single


def classical(operator, *operands, **attributes):
    proto, inputs = single(operator, *operands, **attributes)
    proto.graph.node[0].domain = "ai.onnx.ml"
    proto.opset_import.add(domain="ai.onnx.ml", version=5)
    return proto, inputs


def test_features():
    x = floats(5, 3)
    assert_agrees(*classical("Scaler", x, offset=[0.5, 0.0, -1.0], scale=[2.0, 3.0, 0.25]))
    assert_agrees(*classical("Binarizer", x, threshold=0.2))
    assert_agrees(*classical("ArrayFeatureExtractor", x[0], np.array([[2, 0]])))


@pytest.mark.parametrize("aggregate", range(4))
def test_drawn_trees(aggregate):
    draw, trees, branches = Draw(aggregate), 6, 7
    count, x = trees * branches, draw.whole(-2, 2, 50, 4).astype("float32")
    x[x == 2] = np.nan
    # Each tree is complete, with its nodes in the order of a heap.
    tree, node = np.divmod(np.arange(count), branches)
    ways = {}
    for side, child in ("true", 2 * node + 1), ("false", 2 * node + 2):
        is_leaf = child >= branches
        places = np.where(is_leaf, tree * (branches + 1) - branches, tree * branches) + child
        ways |= {f"nodes_{side}leafs": is_leaf.astype(int), f"nodes_{side}nodeids": places}
    tensors = {
        "nodes_modes": draw.whole(0, 5, count, dtype="uint8"),
        "nodes_splits": draw.whole(-1, 1, count).astype("float32"),
        "leaf_weights": draw.floats(count + trees),
    }
    case = classical(
        "TreeEnsemble",
        x,
        aggregate_function=aggregate,
        n_targets=3,
        tree_roots=np.arange(0, count, branches),
        nodes_featureids=draw.whole(0, 3, count),
        nodes_missing_value_tracks_true=draw.whole(0, 1, count),
        leaf_targetids=draw.whole(0, 2, count + trees),
        **{name: numpy_helper.from_array(x) for name, x in tensors.items()},
        **ways,
    )
    assert_agrees(*case)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams(mode):
    pool = {"pool_int64s": [1, 3, 0, 2, 2, 2, 1, 0, 3], "ngram_counts": [0, 2, 6]}
    places = {"ngram_indexes": [4, 0, 1, 2, 3], "weights": [0.5, 2.0, 3.0, 4.0, 5.0]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    x = Draw(0).whole(0, 3, 3, 30)
    assert_agrees(*single("TfIdfVectorizer", x, mode=mode, **pool, **places, **lengths))


@pytest.mark.parametrize(
    ("name", "nbytes"),
    {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18}.items(),
)
def test_packed_blocks(name, nbytes):
    data = Draw(nbytes).codes("uint8", 4, nbytes)
    data[:, :4] = floats(4, 2, dtype="float16").view("uint8")
    attributes = {
        "format": f"gguf:{name}",
        "shape": [2, 64],
        "opset": onnx.defs.onnx_opset_version(),
    }
    assert_agrees(*single("DequantizePacked", data.ravel(), **attributes), by_reference)
