"""A statement with its sizes and types, and the shapes that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorize.frontend.expression.syntax import Access, Index, Statement
from tensorize.frontend.limits import check_tensor
from tensorize.sizes.tensors import E8M0, FLOAT4, TensorSpec
from tensorize.support.errors import TensorizeError, did_you_mean

_MOST_POINTS_TO_ENUMERATE = 2**26


@dataclass(frozen=True)
class Problem:
    statement: Statement
    sizes: Mapping[str, int]
    dtypes: Mapping[str, str]

    def __post_init__(self) -> None:
        variables = self.statement.variables
        for name in self.sizes:
            if name not in variables:
                raise TensorizeError(
                    f"--size names {name}, which the expression does not use."
                    f"{did_you_mean(name, variables)} Give sizes for {', '.join(variables)} only."
                )
        if missing := [name for name in variables if name not in self.sizes]:
            example = ",".join(f"{name}=64" for name in missing)
            raise TensorizeError(
                f"No size is given for {', '.join(missing)}. Add, for example, --size {example}."
            )
        scale = self.statement.scale
        is_whole = isinstance(scale, int) and abs(scale) < 2**31
        if not (is_whole if "int" in self.accumulator else abs(scale) < 2**127):
            raise TensorizeError(
                f"The factor {scale} does not fit the {self.accumulator} sum. Remove it."
            )
        for spec in (*self.inputs, self.output):
            check_tensor(spec.name, spec.shape, spec.dtype)

    @property
    def accumulator(self) -> str:
        dtypes = set(self.dtypes.values())
        if any("float" in dtype for dtype in dtypes):
            return "float64" if "float64" in dtypes else "float32"
        return "int64" if "int64" in dtypes else "int32"

    @property
    def in_bytes(self) -> set[str]:
        """The inputs of types that TVM cannot compute with."""
        return {name for name, dtype in self.dtypes.items() if dtype in (FLOAT4, E8M0)}

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        shapes: dict[str, tuple[int, ...]] = {}
        for factor in self.statement.factors:
            reached = self.shape_reached(factor)
            shapes[factor.tensor] = tuple(map(max, reached, shapes.get(factor.tensor, reached)))
        return tuple(TensorSpec(name, shape, self.dtypes[name]) for name, shape in shapes.items())

    @property
    def output(self) -> TensorSpec:
        access = self.statement.output
        return TensorSpec(access.tensor, self.shape_reached(access), self.accumulator)

    def is_whole(self, access: Access) -> bool:
        """Whether each axis of the tensor is swept from end to end by one variable."""
        shape = next(spec.shape for spec in self.inputs if spec.name == access.tensor)
        return all(index.name for index in access.indices) and shape == self.shape_reached(access)

    def grid(self, variables: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Every value of each variable, along an axis of its own."""
        axes = np.indices([self.sizes[name] for name in variables], sparse=True)
        return dict(zip(variables, axes, strict=True))

    def shape_reached(self, access: Access) -> tuple[int, ...]:
        return tuple(self._extent(index, access) for index in access.indices)

    def _extent(self, index: Index, access: Access) -> int:
        points = math.prod(self.sizes[name] for name in index.variables)
        if points == 0:
            return 0
        if index.is_affine:
            constant, coefficients = index.affine_terms()
            ends = [step * (self.sizes[name] - 1) for name, step in coefficients.items()]
            low = constant + sum(end for end in ends if end < 0)
            high = constant + sum(end for end in ends if end > 0)
        elif points <= _MOST_POINTS_TO_ENUMERATE:
            values = index.at(self.grid(index.variables))
            low, high = int(np.min(values)), int(np.max(values))
        else:
            raise TensorizeError(
                f"`{index}` in {access} takes too many values to bound. "
                "Replace the variable that is divided by two variables."
            )
        if low < 0:
            raise TensorizeError(
                f"`{index}` in {access} goes down to {low}, and indices start at 0. "
                f"Add {-low} to it, and pad {access.tensor} if you meant padding."
            )
        return high + 1
