import re

import pytest
from support.reports import DTYPE, MMA, THIN, block, report

from tensorize.frontend.workload import NotImported
from tensorize.report.report import Change, Loop, Reason
from tensorize.report.terminal import render
from tensorize.report.text import amount, columns_of, percent, size

BLOCKS = [
    block("/scores/MatMul", 150, DTYPE),
    block("/head/Gemm", 50, DTYPE),
    *(block(f"/encoder/layer.{i}/attention/self/query/MatMul", 100) for i in range(6)),
]
OTHERS = [(f"/encoder/layer.{i}/Softmax", 4 * 10**6, 0.1) for i in range(2)]
CHANGES = [Change("--precision fp16", 1), Change("--precision bf16", 1)]
FULL = report(BLOCKS, others=OTHERS, changes=CHANGES)


def lines(*targets, width=200, **options):
    return [" ".join(line.split()) for line in render(targets, width, **options).splitlines()]


def test_verdict_changes_largest_work_other_operators_and_one_numbered_reason():
    assert lines(FULL)[:16] == [
        "75.0% of 800 M multiply-accumulates map to the matrix unit of cuda:sm_80.",
        "Add --precision fp16 (or bf16) to reach 100.0%.",
        "Estimated cost: 80% in contractions bound by arithmetic, 20% in other operators.",
        "",
        "8 contractions:",
        "share cost* source note m n k instruction filled bound*",
        f"75.0% 60% /encoder/layer.{{0..5}}/attention/self/query/MatMul i=100 j=1000 k=1000 {MMA} "
        "100% arithmetic",
        "18.8% 10% /scores/MatMul unmatched [1] i=150 j=1000 k=1000 plain loops arithmetic",
        "6.2% 10% /head/Gemm unmatched [1] i=50 j=1000 k=1000 plain loops arithmetic",
        "",
        "2 other kernels, after fusion, move 8 MB of 40 MB:",
        "traffic cost* source kind",
        "8 MB 20% /encoder/layer.{0,1}/Softmax reduction",
        "",
        f"[1] dtype: {DTYPE.message.strip()}",
        "Fix: --precision fp16",
    ]
    assert lines(FULL)[17].startswith("* Estimated from the peak rates of an A100, not measured.")


def test_work_on_a_weaker_unit_is_credited():
    weaker = report([block("a", 3), block("b", 1, DTYPE, unit="vector")])
    assert lines(weaker)[0].endswith("of cuda:sm_80. 25.0% run on its vector unit.")


def test_the_headline_says_where_most_will_run():
    stuck = Reason("dtype", "No matrix instruction takes float32.", None)
    fma = report([block(name, 3, stuck, unit="vector", instruction="fma") for name in "ab"])
    text = lines(fma)
    assert text[0] == "100.0% of 6 M multiply-accumulates run on the vector unit of cuda:sm_80."
    assert not re.search(r"\b0\.0%|unmatched|No further flag", " ".join(text + lines(fma, fma)))
    plain = report([block("a", 3, DTYPE), block("b", 1)], changes=CHANGES)
    assert lines(plain)[:2] == [
        "75.0% of 4 M multiply-accumulates run as plain loops on cuda:sm_80. "
        "25.0% map to its matrix unit.",
        "Add --precision fp16 (or bf16) to put 100.0% on the matrix unit.",
    ]


def test_the_verdict_names_what_no_flag_changes():
    ragged = {"utilization": 0.5, "padded": {"m": 16, "n": 1000, "k": 1000}}
    blocks = [
        block("ragged", 8, cost=0.4, **ragged),
        block("free", 8, cost=0.05, estimated_bound="memory", **ragged),
        block("odd", 3, Reason("form", "It is odd.", None), cost=0.05),
        block("head", 1, THIN, "unprofitable", 0.5, estimated_bound="memory", weight_bytes=3200000),
    ]
    assert lines(report(blocks))[1:5] == [
        "No further flag helps 15.0%: see [1].",
        "5.0% would not gain: see [2].",
        "Padding is an estimated 20% of the cost, in ragged, where m=8 becomes 16.",
        "Reading weights is an estimated 40% of the cost: a larger batch would share it.",
    ]


@pytest.mark.parametrize("width", [60, 80, 100, 120])
@pytest.mark.parametrize("count", [1, 2, 6])
def test_every_width_is_kept_to_and_no_figure_is_lost(width, count):
    loops = [Loop(*x) for x in [("yy", 112, "m"), ("xx", 112, "m"), ("f", 64, "n"), ("c", 9, "k")]]
    long = block("/模型".join(f"/part{n}" for n in range(12)), 200, loops=loops, utilization=0.92)
    targets = [report([*BLOCKS, long], f"x86:sapphirerapids{n}", OTHERS) for n in range(count)]
    text = render(targets, width)
    assert max(map(columns_of, text.splitlines())) <= width
    assert text.count("92%") == count and "12544" in text and MMA in text
    assert text.count("unmatched [1]") == 2 * count
    assert long.source in "".join(text.split())


def test_targets_stand_side_by_side_and_share_their_reasons():
    def refused(target):
        reason = Reason("dtype", f"No instruction of {target} takes it.", "--precision bf16")
        blocks = [block("/a", 3, reason), block("/b", 1, reason)]
        return report(blocks, target, changes=[Change("--precision bf16", 1)])

    text = lines(
        report([block("/a", 3), block("/b", 1, THIN, "unprofitable")]), *map(refused, "xy")
    )
    assert text[2:6] == [
        "target share unit mostly on",
        f"cuda:sm_80 75.0% matrix {MMA}",
        "x 100.0% none plain loops",
        "y 100.0% none plain loops",
    ]
    assert {
        "x, y: Add --precision bf16 to put 100.0% on the matrix unit.",
        "share source m x n x k cuda:sm_80 x y",
        f"75.0% /a 3x1000x1000 {MMA} 100% arithmetic unmatched [1] unmatched [1]",
        "25.0% /b 1x1000x1000 unprofitable [2] unmatched [1] unmatched [1]",
        "[1] dtype: No instruction of the target takes it.",
    } <= set(text)


def test_a_long_list_is_cut_but_keeps_each_reason_and_what_is_costly():
    blocks = [block(f"big{n}", 100 + n, cost=0.01) for n in range(40)]
    blocks += [block("rare", 1, THIN, "unprofitable", 0), block("costly", 2, cost=0.6)]
    text = render([report(blocks)], 200)
    assert "rare" in text and "costly" in text and "big39" in text and "big0" not in text
    assert "21 more, all matched; --all lists them" in text
    whole = render([report(blocks)], 200, everything=True)
    assert all(f" {x.source} " in whole for x in blocks) and "more" not in whole


def test_folded_names_claim_no_layer_that_is_not_there():
    names = ["a0.0", "a0.2", "a1.0", "b1", "b4", "c1/q", "c2/q", "c1/v", "c2/v", "c1/o", "d", "d"]
    blocks = [*(block(name, 1) for name in names), block("b2", 2), block("9" * 5000, 3)]
    found = {
        re.split(" i=", x)[0].split(" ", 2)[2] for x in lines(report(blocks), width=9999)[4:-2]
    }
    assert found == {
        "a{0,1}.{0,2} (x3)",
        "b{1,4}",
        "b2",
        "c{1,2}/{q,v}",
        "c1/o",
        "d (x2)",
        "9" * 5000,
    }


def test_causes_come_first_and_what_they_hide_is_one_line():
    def node(source, operator="acme.Relu", cause=None):
        return NotImported(source, operator, "", f"{operator} is unknown.", cause)

    nodes = [node("/odd"), node("/noise", "Random"), *(node(f"/l{n}/act") for n in range(9))]
    nodes += [node(f"/x{n}", f"Op{n}", "/odd") for n in range(2000)]
    many = [block(f"b{n}", 100 + n) for n in range(40)]
    text = lines(report(many, others=OTHERS, not_imported=nodes, assumed={"batch": 1}), width=80)
    assert text[:4] == [
        "`compile` would refuse this model, for 2 causes:",
        "- /odd and 9 more (acme.Relu): acme.Relu is unknown.",
        "- /noise (Random): Random is unknown.",
        "2,000 further nodes cannot be reached. The figures below are for the rest.",
    ]
    assert len(text) <= 24 and "batch=1" in text[-1]


def test_colour_adds_nothing_else():
    coloured = render([FULL], colour=True)
    assert coloured != render([FULL]) == re.sub(r"\x1b\[\d+m", "", coloured)


def test_rounding_never_says_all_or_nothing():
    assert [percent(x) for x in (0, 1e-9, 0.99999, 1)] == ["0.0%", "<0.1%", "99.9%", "100.0%"]
    assert [percent(x, 0) for x in (0.005, 0.996)] == ["<1%", "99%"]
    assert [amount(x) for x in (999_499, 999_999, 10**16)] == ["999,499", "1 M", "10,000 T"]
    assert [size(x) for x in (999, 1000, 999_999)] == ["999 B", "1 kB", "1 MB"]
