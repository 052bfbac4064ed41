"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def options(
    shape: list[str] | None,
    size: list[str] | None,
    dtype: list[str] | None,
    precision: str,
    keep_precision: list[str] | None,
    instruction: str | None,
) -> dict[str, Any]:
    """The flags that describe a workload, by the names that the Python functions give them."""
    return {
        "shapes": shape,
        "sizes": size,
        "dtype": dtype,
        "precision": precision,
        "keep_precision": keep_precision,
        "instruction": instruction,
    }


WorkloadArgument = Annotated[
    str,
    Argument(
        metavar="WORKLOAD",
        help="An ONNX, TVMScript or TVM JSON file, an einsum string, an index expression, or "
        "one of resnet50, minilm, gemm20, deepbench/gemm, deepbench/conv.",
    ),
]
TARGET_OPTION = Option(
    "--target", metavar="TARGET", help="host, or FAMILY:CHIP as in x86:avx2 or cuda:sm_80."
)
Target = Annotated[str, TARGET_OPTION]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=SIZE",
        help="An input's shape (input_ids=1x128) or a symbolic dimension's size. Repeatable.",
    ),
]
Sizes = Annotated[
    list[str] | None,
    Option("--size", metavar="i=N,...", help="The extent of each index of an expression."),
]
Dtypes = Annotated[
    list[str] | None,
    Option(
        "--dtype",
        metavar="TYPE",
        help="The type of an expression's inputs: one for all (float32), or A=uint8,B=int8.",
    ),
]
Precision = Annotated[
    str,
    Option(
        "--precision",
        metavar="keep|tf32|fp16|bf16",
        help="The type that float32 operands of contractions may be converted to.",
    ),
]
KeepPrecision = Annotated[
    list[str] | None,
    Option(
        "--keep-precision",
        metavar="GLOB",
        help="Exempt nodes from --precision and from Winograd's form. Repeatable.",
    ),
]
Instruction = Annotated[
    str | None,
    Option(
        "--instruction",
        metavar="NAME|FAMILY|none",
        help="Use this wherever it fits, even where other code is faster.",
    ),
]
Database = Annotated[
    Path | None,
    Option(
        "--db",
        metavar="FILE",
        help="The tuning database. Default: $TENSORIZE_DB, else one in the user's cache folder.",
    ),
]
Inputs = Annotated[
    Path | None,
    Option("--inputs", metavar="IN.npz", help="An array for each input. Default: made up."),
]
Threads = Annotated[
    int | None,
    Option("--threads", min=1, metavar="N", help="Default: the cores that the process may use."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
