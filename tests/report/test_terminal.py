from tensorize.report.terminal import percent, render

DTYPE = {"code": "dtype", "message": "Both operands are float32. " * 4, "fix": "--precision fp16"}


def block(source, m, reason=None):
    extents = {"m": m, "n": 1000, "k": 1000}
    return {
        "source": source,
        "macs": m * 10**6,
        "status": "unmatched" if reason else "matched",
        "instruction": None if reason else "mma.m16n8k16.f16.f32",
        "unit": None if reason else "matrix",
        "utilization": 0.92,
        "loops": [
            {"name": x, "extent": extents[role], "role": role} for x, role in ("im", "jn", "kk")
        ],
        "reason": reason,
    }


def text(blocks, width=80, not_imported=(), **more):
    macs = sum(x["macs"] for x in blocks)
    matched = sum(x["macs"] for x in blocks if x["status"] == "matched")
    target = {"target": "cuda:sm_80", "macs": macs, "macs_matched": matched, "blocks": blocks}
    target |= {"coverage": matched / (macs or 1), "not_imported": not_imported}
    return render(
        [target | {"unit": "matrix", "assumed": {}, "coverage_by_unit": {}, **more}], width
    )


BLOCKS = [
    block("/scores/MatMul", 150, DTYPE),
    block("/head/Gemm", 50, DTYPE),
    *(block(f"/encoder/layer.{i}/attention/self/query/MatMul", 100) for i in range(6)),
]


def test_verdict_fix_largest_work_and_one_numbered_reason():
    lines = text(BLOCKS, width=200).splitlines()
    assert lines[:2] == [
        "75.0% of 800 M multiply-accumulates map to the matrix unit of cuda:sm_80.",
        "Add --precision fp16 to reach 100.0%.",
    ]
    assert [" ".join(line.split()) for line in lines[4:7]] == [
        "75.0% /encoder/layer.{0..5}/attention/self/query/MatMul i=100 j=1000 k=1000 "
        "mma.m16n8k16.f16.f32 92%",
        "18.8% /scores/MatMul i=150 j=1000 k=1000 unmatched [1]",
        "6.2% /head/Gemm i=50 j=1000 k=1000 unmatched [1]",
    ]
    assert lines[8].startswith("[1] dtype: ") and lines[9:] == ["    Fix: --precision fp16"]


def test_work_on_a_weaker_unit_is_credited():
    report = text(BLOCKS, width=200, coverage_by_unit={"matrix": 0.75, "dot": 0, "vector": 0.25})
    assert report.splitlines()[0].endswith("of cuda:sm_80. 25.0% run on its vector unit.")


def test_80_columns_lose_nothing():
    narrow = text(BLOCKS)
    assert max(map(len, narrow.splitlines())) <= 80
    assert sorted(narrow.split()) == sorted(text(BLOCKS, width=200).split())


def test_folded_names_claim_no_layer_that_is_not_there():
    folded = text(
        [block(name, 1) for name in ("a0.0", "a0.2", "a1.0", "b1", "b4")] + [block("b2", 2)]
    )
    assert "a{0,1}.{0,2} (x3)" in folded and "b{1,4}\n" in folded.replace(" ", "\n")


def test_what_was_not_imported_or_was_assumed_is_said():
    node = {"source": "/odd", "operator": "acme.Relu", "message": "Its domain is unknown."}
    report = text([], not_imported=[node], assumed={"batch": 1})
    assert "no multiply-accumulates" in report and "1 node was not imported" in report
    assert "/odd (acme.Relu)\n    Its domain is unknown." in report and "batch=1" in report


def test_rounding_never_says_all_or_nothing():
    assert [percent(x) for x in (0, 1e-9, 0.99999, 1)] == ["0.0%", "<0.1%", "99.9%", "100.0%"]
