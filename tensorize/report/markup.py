"""HTML in which a string is always text: only `tag` makes markup."""

import html
from collections.abc import Iterable


class Markup(str):
    """HTML that is escaped already."""


Content = str | None | Iterable["Content"]

_VOID = {"input", "meta", "wbr"}


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`tag("td.number", ...)` has a class. `data_cost=` is `data-cost=`, and None is left out."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    closing = "" if name in _VOID else f"{_joined(content)}</{name}>"
    return Markup(f"<{name}{written}>{closing}")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content)
    return "".join(map(_joined, content or ()))
