"""The flags that several commands share."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from typer import Argument, Option

if TYPE_CHECKING:
    from tensorize.graph.policy import Policy

_DEFAULTS = {"precision": "keep"}

WorkloadArgument = Annotated[
    str,
    Argument(
        metavar="WORKLOAD",
        help="An ONNX, TVMScript or TVM JSON file, a language model's folder, an einsum string, an "
        "index expression, or one of resnet50, minilm, gemm20, deepbench/gemm, deepbench/conv.",
    ),
]
TARGET_OPTION = Option(
    "--target", metavar="TARGET", help="host, or FAMILY:CHIP as in x86:avx2 or cuda:sm_80."
)
Target = Annotated[str, TARGET_OPTION]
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


class Options(TypedDict):
    """The flags that describe a workload, by the names that the Python functions give them."""

    shapes: Annotated[
        list[str] | None,
        Option(
            "--shape",
            metavar="NAME=SIZE",
            help="An input's shape (input_ids=1x128) or a symbolic dimension's size. Repeatable.",
        ),
    ]
    sizes: Annotated[
        list[str] | None,
        Option("--size", metavar="i=N,...", help="The extent of each index of an expression."),
    ]
    dtype: Annotated[
        list[str] | None,
        Option(
            "--dtype",
            metavar="TYPE",
            help="The type of an expression's inputs: one for all (float32), or A=uint8,B=int8.",
        ),
    ]
    precision: Annotated[
        str,
        Option(
            "--precision",
            metavar="keep|split|tf32|fp16|bf16|int8",
            help="The type that float32 operands of contractions may be converted to. int8 is "
            "only for those that meet quantised weights. split keeps float32's accuracy.",
        ),
    ]
    weights: Annotated[
        str | None,
        Option("--weights", metavar="int8|int4", help="Quantise constant matrices, by groups."),
    ]
    keep_precision: Annotated[
        list[str] | None,
        Option(
            "--keep-precision",
            metavar="GLOB",
            help="Exempt nodes from --precision, --weights and Winograd's form. Repeatable.",
        ),
    ]
    instruction: Annotated[
        str | None,
        Option(
            "--instruction",
            metavar="NAME|FAMILY|none",
            help="Use this wherever it fits, even where other code is faster.",
        ),
    ]


def with_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Show Typer the command's `**options: Unpack[Options]` as one parameter for each flag."""
    *own, _ = signature(command).parameters.values()
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name), annotation=flag)
        for name, flag in Options.__annotations__.items()
    ]
    command.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


def loading(options: Options) -> dict[str, Any]:
    """The arguments of `load_workloads`."""
    return {"shapes": options["shapes"], "sizes": options["sizes"], "dtype": options["dtype"]}


def policy(options: Options) -> "Policy":
    from tensorize.graph.policy import Policy

    exempt, forced = options["keep_precision"], options["instruction"]
    return Policy.parse(options["precision"], exempt, forced, options["weights"])
