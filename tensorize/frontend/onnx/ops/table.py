"""The one table of operators, by domain and name. Any other takes ONNX's definition, if any."""

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.ops import (
    activations,
    classical,
    contractions,
    control_flow,
    detection,
    determinant,
    einsum,
    elementwise,
    grid_sample,
    grouped_attention,
    indexing,
    integer_products,
    microsoft_fused,
    microsoft_layers,
    microsoft_quantised,
    movement,
    n_grams,
    narrow_types,
    normalisation,
    packed_blocks,
    patches,
    pooling,
    quantisation,
    random,
    recurrent,
    reductions,
    resize,
    running,
    scatters,
    selection,
    sequences,
    shapes,
    signals,
    softmax,
    top_k,
)

FAMILIES = {
    "ai.onnx": (
        *(activations, contractions, control_flow, einsum, elementwise, grid_sample, indexing),
        *(integer_products, movement, normalisation, pooling, quantisation, recurrent),
        *(reductions, resize, running, sequences, shapes, softmax, top_k),
        *(detection, determinant, narrow_types, patches, random, scatters, selection, signals),
        *(n_grams, packed_blocks),
    ),
    "ai.onnx.ml": (classical,),
    "com.microsoft": (grouped_attention, microsoft_fused, microsoft_layers, microsoft_quantised),
}
OPERATORS: dict[tuple[str, str], Operator] = {
    (domain, name): operator
    for domain, families in FAMILIES.items()
    for family in families
    for name, operator in family.OPERATORS.items()
}
