"""Rewrite the table of passes in docs/architecture.md from tensorize/compiler/passes.py."""

from pathlib import Path

from tensorize.compiler import passes

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
BEGIN, END = "<!-- passes: begin -->\n", "<!-- passes: end -->\n"


def with_table(text: str) -> str:
    firsts = {getattr(passes, name)[0]: f"`{name}`" for name in ("FIND", "DECIDE", "ARRANGE")}
    rows = [f"| {firsts.get(x, '')} | `{x.name}` | {x.summary} |\n" for x in passes.PASSES]
    table = "".join(["| Part | Pass | What it does |\n|---|---|---|\n", *rows])
    return text[: text.index(BEGIN)] + BEGIN + table + text[text.index(END) :]


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
