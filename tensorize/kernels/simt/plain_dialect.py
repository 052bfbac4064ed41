"""The part of a dialect that TensorIR can say by itself."""

from typing import NoReturn

from tvm import tirx

from tensorize.kernels.simt.device import Statement
from tensorize.tir.expressions import Expr, cast, constant, shared


class PlainDialect:
    """For a chip with no asynchronous copies, no matrix loads and no conversion to tf32."""

    def barrier(self) -> Statement:
        return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def sealed(self, position: Expr) -> Expr:
        return position

    def with_all_registers(self, body: Statement) -> Statement:
        return body

    def round_to_tf32(self, value: Expr) -> Expr:
        """A matrix unit would drop the low bits, and so round towards zero."""

        def rounded(x: Expr) -> Expr:
            bits = tirx.reinterpret("uint32", x) + constant(0x1000, "uint32")
            nearest = tirx.reinterpret("float32", bits & constant(0xFFFFE000, "uint32"))
            return tirx.Select(tirx.EQ(x, x), nearest, constant(float("nan"), "float32"))

        return shared(value, rounded)

    def paired(self, low: Expr, high: Expr, dtype: str) -> Expr:
        def bits(x: Expr) -> Expr:
            if dtype == "float16":
                return cast("uint32", tirx.reinterpret("uint16", cast(dtype, x)))
            return tirx.reinterpret("uint32", x) + constant(0x8000, "uint32") >> sixteen

        sixteen = constant(16, "uint32")
        return bits(low) | bits(high) << sixteen

    def _lacks(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("The device has no asynchronous copies and no matrix loads.")

    copy_async = commit_copies = await_copies = load_matrices = _lacks
