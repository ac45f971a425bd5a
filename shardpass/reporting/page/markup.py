"""HTML in which a string is text unless it was made here, so that no name can become markup."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

from shardpass.passes.ir.listing import printable


class Markup(str):
    """HTML that is safe to insert as it is."""


Content: TypeAlias = "str | Iterable[Content]"


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """An element. `class_` gives `class`, `data_x` gives `data-x`, and `None` gives nothing."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("input", "meta"):
        return Markup(f"<{name}{pairs}>")
    return Markup(f"<{name}{pairs}>{joined(content)}</{name}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    return Markup(_escaped(content) if isinstance(content, str) else "".join(map(joined, content)))


def _escaped(text: str) -> str:
    return html.escape("\n".join(map(printable, text.split("\n"))))
