"""TfIdfVectorizer on integers: each n-gram is compared with each place in the text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, Unsupported, reduce_axes
from tensorize.sizes.tir import to_expression


def _grams(node: Node) -> tuple[np.ndarray, np.ndarray]:
    """For each result, its n-gram, and the length of that, or 0 if it is not counted."""
    if (pool := node.attribute("pool_int64s")) is None:
        raise Unsupported("its n-grams are strings")
    starts, places = [*node.attribute("ngram_counts"), len(pool)], node.attribute("ngram_indexes")
    grams = [
        pool[at : at + n]
        for n in range(1, len(starts))
        for at in range(starts[n - 1], starts[n], n)
    ]
    if len(set(places)) != len(grams):
        raise Invalid("each of its n-grams needs a place of its own in ngram_indexes")
    table = np.zeros((max(places) + 1, len(starts) - 1), "int64")
    lengths = np.zeros(len(table), "int64")
    counted = range(node.attribute("min_gram_length"), node.attribute("max_gram_length") + 1)
    for at, gram in zip(places, grams, strict=True):
        table[at, : len(gram)], lengths[at] = gram, len(gram) * (len(gram) in counted)
    return table, lengths


def tf_idf(node: Node) -> Expr:
    (table, lengths), (*batch, width) = _grams(node), node.shape(0)
    skips, mode = node.attribute("max_skip_count") + 1, node.choice("mode", "TF", "IDF", "TFIDF")

    def counted(index: Sequence[Any], x: Any, grams: Any, sizes: Any) -> Any:
        (skip, start), length = reduce_axes([skips, width]), sizes(index[-1])
        tests = [tirx.any(length > 1, tirx.all(length == 1, skip == 0))]
        for n in range(table.shape[1]):
            at, last = start + n * (skip + 1), to_expression(width) - 1
            is_same = x(*index[:-1], tirx.min(at, last)) == grams(index[-1], n)
            tests.append(tirx.any(length <= n, tirx.all(at <= last, is_same)))
        return te.sum(tirx.all(*tests).astype("int32"), axis=[skip, start])

    def weighted(count: Any, weight: Any) -> Any:
        count = (tirx.min(count, 1) if mode == "IDF" else count).astype("float32")
        return count if mode == "TF" else count * weight

    counts = node.compute((*batch, len(table)), counted, node.tensor(0, "int64"), table, lengths)
    weights = np.zeros(len(table), "float32")
    weights[node.attribute("ngram_indexes")] = node.attribute("weights", 1)
    return node.elementwise(weighted, counts, weights)


OPERATORS = {"TfIdfVectorizer": Operator(tf_idf)}
