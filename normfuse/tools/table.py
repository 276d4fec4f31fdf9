"""This is a small table that prints as text, and renders as HTML in a notebook."""

import html
from collections.abc import Sequence

from normfuse.compiler.text_table import aligned


class Table:
    def _caption(self) -> str:
        raise NotImplementedError

    def _cells(self) -> Sequence[Sequence[str]]:
        """Returns the heading, then the rows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self._caption()}\n{aligned(self._cells())}"

    def _repr_html_(self) -> str:
        lines = [f"<table><caption>{html.escape(self._caption())}</caption>"]
        for index, row in enumerate(self._cells()):
            tag = "td" if index else "th"
            lines.append(f"<tr>{''.join(f'<{tag}>{html.escape(c)}</{tag}>' for c in row)}</tr>")
        return "\n".join([*lines, "</table>"])
