"""Tables that print what their numbers mean."""

import html
import textwrap
from typing import Any

import pandas as pd


class NotedTable(pd.DataFrame):
    """A data frame that shows `attrs["note"]` under itself, as text and in a notebook."""

    @property
    def _constructor(self) -> type:
        return NotedTable

    def to_string(self, buf: Any = None, **options: Any) -> Any:
        text = super().to_string(buf, **options)
        if text is None or "note" not in self.attrs:
            return text
        return f"{text}\n\n{textwrap.fill(self.attrs['note'], 100)}"

    def _repr_html_(self) -> str | None:
        page = super()._repr_html_()
        note = html.escape(self.attrs.get("note", ""))
        return page and f'{page}<p class="tex2jax_ignore mathjax_ignore">{note}</p>'


def with_note(table: pd.DataFrame, note: str) -> pd.DataFrame:
    noted = NotedTable(table)
    noted.attrs["note"] = note
    return noted
