"""A sample of ONNX's own cases. tests/test_backend.py runs them all."""

import pytest
from support.onnx_node_cases import DISPUTED, NOISY, cases, check_refusal, refusal


@pytest.mark.parametrize("all_constant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_first_case_of_every_operator(all_constant):
    first, failures = {}, {}
    for case in cases().values():
        first.setdefault(case.model.graph.node[0].op_type, case)
    assert len(first) > 150
    others = (x for name, x in cases().items() if name in DISPUTED or NOISY.fullmatch(name))
    for case in [*first.values(), *others]:
        try:
            if message := refusal(case, all_constant):
                check_refusal(case.name, case.model, message)
        except Exception as error:
            failures[case.name] = " ".join(str(error).split())[:300]
    assert not failures


def test_text_that_is_folded_is_refused_as_text():
    case = cases()["test_strnormalizer_nostopwords_nochangecase"]
    assert "string" in refusal(case, all_constant=True)
