"""The page, in a real browser."""

from itertools import combinations

import onnx
import pytest
from support.browser import Browser
from support.command_line import run
from support.reports import DTYPE, HOSTILE, THIN, block, encoder, hostile_model, report

from tensorize.report.page import page
from tensorize.report.text import visible

LAYERS = [f"/encoder/layer.{n}/attention/self/query/MatMul" for n in range(6)]
OTHERS = [("/Softmax", 8 * 10**6, 0.2)]


def blocks(reason):
    return [
        *(block(name, 100) for name in LAYERS),
        block("/scores/MatMul", 300, reason),
        block("/head/Gemm", 100, THIN, "unprofitable"),
    ]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(autouse=True)
def no_errors_and_no_requests(browser):
    yield
    assert browser.seen("Runtime.exceptionThrown", "Log.entryAdded") == []
    assert len(browser.seen("Network.requestWillBeSent")) == 1  # the file itself


@pytest.fixture
def two_targets(tmp_path):
    targets = [report(blocks(DTYPE), others=OTHERS), report(blocks(None), "rocm:gfx942", OTHERS)]
    (path := tmp_path / "report.html").write_text(page("model.onnx", targets), "utf-8")
    return path


def areas(browser):
    """The share of the map that each status has. Its tiles must not overlap."""
    tiles = browser.each(".tile", "[x.classList[1], x.getBoundingClientRect().toJSON()]")
    for (_, a), (_, b) in combinations(tiles, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 1
    (whole,) = browser.each("#map", "x.clientWidth * x.clientHeight")
    shares = dict.fromkeys((status for status, _ in tiles), 0)
    for status, box in tiles:
        shares[status] += box["width"] * box["height"] / whole
    return pytest.approx(shares, abs=0.005)


def rows(browser):
    return browser.each("tbody tr", "x.querySelector('bdi').textContent")


def test_the_map_shows_the_work_by_size_and_status(browser, two_targets):
    browser.open(two_targets)
    assert areas(browser) == {"matched": 0.6, "unmatched": 0.3, "unprofitable": 0.1}
    browser.click("[value=bytes]")
    assert areas(browser) == {"matched": 0.6, "unmatched": 0.1, "unprofitable": 0.1, "other": 0.2}
    browser.click(".tile.unmatched")
    assert browser.each("tr.chosen bdi") == ["/scores/MatMul"]
    browser.click("tr.chosen a")
    assert browser.each("li:target code") == ["--precision fp16"]


def test_search_filters_rows_and_fades_tiles(browser, two_targets):
    browser.open(two_targets)
    folded = "/encoder/layer.{0..5}/attention/self/query/MatMul"
    for words, found in {
        "SCORES": ["/scores/MatMul"],
        "layer.3/attention": [folded],
        "matched": [folded],
        "matmul unmatched": ["/scores/MatMul"],
        "reduction": ["/Softmax"],
        "m16n8k16": [folded],
    }.items():
        browser.type("#search", words)
        assert rows(browser) == found, words
    assert browser.each("#found") == ["1 of 4 rows"]
    assert browser.each(".tile:not(.faded)", "x.classList[1]") == ["matched"]
    browser.click("summary")
    assert browser.each("details li") == LAYERS


def test_each_target_has_a_tab_and_they_stand_side_by_side(browser, two_targets):
    browser.open(two_targets)
    assert browser.each("nav strong") == ["60.0%", "90.0%"]
    browser.click("nav button", 1)
    assert browser.each(".verdict h2") == [
        "90.0% of 1 G multiply-accumulates map to the matrix unit of rocm:gfx942."
    ]
    assert areas(browser) == {"matched": 0.9, "unprofitable": 0.1}
    browser.click("nav button", 2)
    assert browser.each("th") == ["share", "source", "cuda:sm_80", "rocm:gfx942"]
    assert browser.each("tr:nth-child(2) .key") == ["unmatched [1]", "matched"]


def lightness(colour):
    channels = [int(x) / 255 for x in colour[colour.index("(") + 1 : -1].split(",")]
    linear = [x / 12.92 if x < 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in channels]
    return 0.05 + sum(x * y for x, y in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1280, "light")])
def test_it_fits_and_can_be_read(browser, two_targets, width, scheme):
    browser.open(two_targets, width, scheme=scheme)
    browser.click("[value=cost]")
    assert all(browser.each("html, .scroll", "x.scrollWidth <= x.clientWidth"))
    colours = "[getComputedStyle(x).color, getComputedStyle(x).backgroundColor]"
    pairs = [list(map(lightness, pair)) for pair in browser.each("body, .tile", colours)]
    assert len(pairs) == 5 and all(max(pair) / min(pair) >= 4.5 for pair in pairs)
    assert (pairs[0][0] > pairs[0][1]) == (scheme == "dark")


def test_the_tables_need_no_script(browser, two_targets):
    browser.open(two_targets, scripts=False)
    assert len(browser.each(".verdict h2")) == 2 and rows(browser).count("/head/Gemm") == 3
    assert browser.each("#search") == []


def test_the_command_writes_it(browser, tmp_path):
    onnx.save(encoder(), tmp_path / "a model.onnx")
    path = tmp_path / "é page.html"
    outcome = run("check", tmp_path / "a model.onnx", "--target=sm_80", "--html", path)
    assert outcome.status == 0 and outcome.stdout.endswith(f"Wrote {path}.\n")
    browser.open(path)
    assert browser.each("h1") == ["a model.onnx"] and str(tmp_path) not in path.read_text("utf-8")
    assert browser.each(".verdict h2") == [outcome.stdout.splitlines()[0]]
    assert browser.each(".verdict code") == ["--precision fp16"]
    assert {"/layer.{0..2}/MatMul", "/head"} <= set(rows(browser))


def test_a_model_with_no_contraction_is_mapped_by_its_traffic(browser, tmp_path):
    (path := tmp_path / "page.html").write_text(page("m", [report([], others=OTHERS)]), "utf-8")
    browser.open(path)
    assert areas(browser) == {"other": 1}


def test_names_stay_plain_text(browser, tmp_path):
    path = tmp_path / "page.html"
    run("check", hostile_model(tmp_path), "--target=sm_80", "--target=avx2", "--html", path)
    assert path.read_text("utf-8").replace("\n", "").isprintable()
    browser.open(path)
    assert browser.value("[window.injected, document.scripts.length]") == [None, 1]
    assert browser.value("document.querySelectorAll('img, b').length") == 0
    assert rows(browser)[0] == f"product{visible(HOSTILE)}"
    assert browser.each(".tile", "x.title")[0].startswith(f"product{visible(HOSTILE)}\n")
    (text,) = browser.each("body")
    assert all(f"{x}{visible(HOSTILE)}" in text for x in ("rows", "odd", "acme", "Odd"))
    assert browser.each("h1") == ["<b>\\u202e.onnx"]
