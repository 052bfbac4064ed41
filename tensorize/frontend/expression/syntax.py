"""Index expressions and einsum strings, parsed to one form: a sum of products."""

from __future__ import annotations

import ast
import operator
import re
import string
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorize.frontend import limits
from tensorize.support.errors import TensorizeError
from tensorize.support.text import check_typed

_EXAMPLE = '"C[i,j] += A[i,k] * B[k,j]"'
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Index:
    """What stands between two commas: `k`, `2*y + r`, `f // 16`."""

    node: ast.expr

    @classmethod
    def of(cls, name: str) -> Index:
        return cls(ast.Name(name))

    def __str__(self) -> str:
        return ast.unparse(self.node)

    @property
    def name(self) -> str | None:
        """The variable, if the index is nothing more."""
        return self.node.id if isinstance(self.node, ast.Name) else None

    @property
    def variables(self) -> tuple[str, ...]:
        names = [node for node in ast.walk(self.node) if isinstance(node, ast.Name)]
        return distinct(n.id for n in sorted(names, key=lambda n: getattr(n, "col_offset", 0)))

    @property
    def is_affine(self) -> bool:
        return not any(isinstance(n, ast.FloorDiv | ast.Mod) for n in ast.walk(self.node))

    def at(self, values: Mapping[str, Any]) -> Any:
        """The index where its variables have these values: numbers, arrays or expressions."""
        match self.node:
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](Index(left).at(values), Index(right).at(values))
            case ast.UnaryOp(_, operand):
                return 0 - Index(operand).at(values)
            case ast.Name(name):
                return values[name]
        return ast.literal_eval(self.node)

    def affine_terms(self) -> tuple[int, dict[str, int]]:
        """The constant, and each variable's coefficient."""
        origin = dict.fromkeys(self.variables, 0)
        constant = self.at(origin)
        return constant, {name: self.at(origin | {name: 1}) - constant for name in origin}


@dataclass(frozen=True)
class Access:
    tensor: str
    indices: tuple[Index, ...]

    @classmethod
    def plain(cls, tensor: str, variables: Iterable[str]) -> Access:
        return cls(tensor, tuple(map(Index.of, variables)))

    def __str__(self) -> str:
        return f"{self.tensor}[{', '.join(map(str, self.indices))}]"

    @property
    def variables(self) -> tuple[str, ...]:
        return distinct(name for index in self.indices for name in index.variables)


@dataclass(frozen=True)
class Statement:
    """`output += scale * factors[0] * factors[1] ...`, for every value of every variable."""

    output: Access
    factors: tuple[Access, ...]
    scale: float = 1

    @property
    def inputs(self) -> tuple[str, ...]:
        return distinct(factor.tensor for factor in self.factors)

    @property
    def variables(self) -> tuple[str, ...]:
        return distinct(v for access in (self.output, *self.factors) for v in access.variables)


def parse(text: str) -> Statement:
    _check_limit("characters", len(text), limits.MOST_CHARACTERS)
    check_typed(text, "The expression")
    statement = parse_expression(text) if "=" in text or "[" in text else parse_einsum(text)
    _check_limit("operands", len(statement.factors), limits.MOST_OPERANDS)
    _check_limit("indices", len(statement.variables), limits.MOST_INDICES)
    for access in (statement.output, *statement.factors):
        limits.check_tensor(access.tensor, [1] * len(access.indices), "int8")
    return statement


def _check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise TensorizeError(
            f"The expression has {count:,} {what}, and the limit is {limit:,}. "
            "Simplify it, or write it in steps as TVMScript or ONNX."
        )


def _depth(statements: list[ast.stmt]) -> int:
    level: list[ast.AST] = list(statements)
    depth = 0
    while level := [x for node in level for x in ast.iter_child_nodes(node) if x._fields]:
        depth += 1
    return depth


def parse_einsum(text: str) -> Statement:
    problem = f'The einsum string "{text}"'
    left, arrow, output = "".join(text.split()).partition("->")
    if "..." in text:
        raise TensorizeError(f"{problem} has an ellipsis. Give each of its axes a letter.")
    if stray := re.search(r"[^A-Za-z,]", left) or re.search(r"[^A-Za-z]", output):
        raise TensorizeError(
            f"{problem} has a stray '{stray[0]}'. Write one letter for each axis, a comma "
            'between operands, and one output, as in "ik,kj->ij".'
        )
    operands, letters = left.split(","), left.replace(",", "")
    _check_limit("operands", len(operands), limits.MOST_OPERANDS)
    if not letters:
        raise TensorizeError(f'{problem} needs operands with axes, as in "ik,kj->ij".')
    if not arrow:
        output = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    for letter in output:
        if letter not in letters:
            raise TensorizeError(f"{problem} has {letter} in its output only. Remove it there.")
        if output.count(letter) > 1:
            raise TensorizeError(f"{problem} repeats {letter} in its output. Keep one.")
    factors = tuple(map(Access.plain, string.ascii_uppercase, operands))
    return Statement(Access.plain("out", output), factors)


def parse_expression(text: str) -> Statement:
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(re.sub(r"\[\s*\]", "[()]", " ".join(text.split()))).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", error)
        if isinstance(error, RecursionError | MemoryError) or "too many nested" in str(cause):
            text, cause = text[:40] + "...", f"the limit is {limits.MOST_DEPTH} levels of nesting"
        raise TensorizeError(
            f'The index expression "{text}" cannot be read: {cause}. Write it like {_EXAMPLE}.'
        ) from None
    _check_limit("levels of nesting", _depth(body), limits.MOST_DEPTH)
    match body:
        case [ast.AugAssign(target, ast.Add(), value) | ast.Assign([target], value)]:
            statement = Statement(_access(target), *_product(value))
        case _:
            raise TensorizeError(
                f'The index expression "{text}" is not one += statement. Write it like {_EXAMPLE}.'
            )
    _check(statement)
    return statement


def _product(node: ast.expr) -> tuple[tuple[Access, ...], float]:
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            (first, scale), (second, other_scale) = _product(left), _product(right)
            return first + second, scale * other_scale
        case ast.UnaryOp(ast.USub(), operand):
            factors, scale = _product(operand)
            return factors, -scale
        case ast.Constant(int() | float() as number):
            return (), number
    return (_access(node),), 1


def _access(node: ast.expr) -> Access:
    match node:
        case ast.Name(name):
            return Access(name, ())
        case ast.Subscript(ast.Name() | ast.Subscript() as outer, index):  # also A[i][k], as in C
            first, indices = _access(outer), index.elts if isinstance(index, ast.Tuple) else [index]
            return Access(first.tensor, (*first.indices, *map(_index, indices)))
    raise TensorizeError(
        f"`{ast.unparse(node)}` is not a tensor with indices. An index expression multiplies "
        f"tensors and numbers, like {_EXAMPLE}; write anything more as TVMScript or ONNX."
    )


def _index(node: ast.expr) -> Index:
    if not _is_index(node):
        raise TensorizeError(
            f"`{ast.unparse(node)}` cannot be an index. Build it from variables and whole numbers "
            "with + and -, * by a number, and // or % by a positive number, as in 2*y + r."
        )
    return Index(node)


def _is_index(node: ast.expr) -> bool:
    match node:
        case ast.Name():
            return True
        case ast.Constant(value):
            return type(value) is int and value < 2**40
        case ast.UnaryOp(ast.USub(), operand):
            return _is_index(operand)
        case ast.BinOp(left, op, right) if _is_index(left) and _is_index(right):
            if isinstance(op, ast.Mult):
                return not (Index(left).variables and Index(right).variables)
            if isinstance(op, ast.FloorDiv | ast.Mod):
                return not Index(right).variables and Index(right).at({}) > 0
            return isinstance(op, ast.Add | ast.Sub)
    return False


def _check(statement: Statement) -> None:
    output = statement.output
    if not statement.factors:
        raise TensorizeError(f"{output} is given no tensor to sum. Write it like {_EXAMPLE}.")
    names = [index.name for index in output.indices]
    if None in names or len(set(names)) < len(names):
        raise TensorizeError(
            f"The output {output} must have a different plain variable on each axis. Move the "
            "arithmetic to the inputs' indices; write a scatter, such as a transposed "
            "convolution, as TVMScript or ONNX."
        )
    if output.tensor in statement.inputs:
        raise TensorizeError(f"{output.tensor} is both the output and an input. Rename one.")
    first_uses: dict[str, Access] = {}
    for access in (output, *statement.factors):
        if access.tensor in statement.variables and not access.indices:
            raise TensorizeError(f"{access.tensor} is both an index and a tensor. Rename one.")
        first = first_uses.setdefault(access.tensor, access)
        if len(first.indices) != len(access.indices):
            raise TensorizeError(f"{first} and {access} differ in rank. Rename one of them.")
