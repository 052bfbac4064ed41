"""ONNX's own cases: each gives the right answer, or is refused by name."""

import re

import pytest
from onnx_node_cases import cases, refusal

from tensorize.frontend.onnx.converters import CONVERTERS

# What may be refused though its operator has a converter.
EXOTIC = re.compile(
    r"string|float8|float4|float6|int4|int2|e4m3|e5m2|sequence|optional|identity_opt|training|"
    r"reduction='mean'|peepholes|complex",
    re.IGNORECASE,
)


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def check(case, all_constant=False):
    message = refusal(case, all_constant)
    if message is None:
        return
    graph = case.model.graph
    names = [*operators(graph), *(f"'{x.name}'" for x in (*graph.input, *graph.output))]
    assert any(name in message for name in names), message
    if len(graph.node) == 1 and graph.node[0].op_type in CONVERTERS:
        assert EXOTIC.search(case.name + message), message


def failures_among(chosen, all_constant=False):
    failures = {}
    for case in chosen:
        try:
            check(case, all_constant)
        except Exception as error:
            failures[case.name] = " ".join(str(error).split())[:300]
    return failures


def test_the_first_case_of_every_operator():
    first = {}
    for case in cases().values():
        first.setdefault(case.model.graph.node[0].op_type, case)
    assert len(first) > 150
    assert not failures_among(first.values())


@pytest.mark.slow
@pytest.mark.parametrize("all_constant", [False, True])
def test_every_case(all_constant):
    assert not failures_among(cases().values(), all_constant)
