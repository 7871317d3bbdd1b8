"""The report as programs and notebooks get it."""

import shutil
from html import escape
from typing import Any

from truestep.own_imports import Apart
from truestep.report import model
from truestep.report.as_json import to_dict
from truestep.report.terminal import USUAL_WIDTH, WIDEST, render_text


class Report:
    """Print it for the terminal report, end a notebook cell with it for the page, or call `to_dict`."""

    def __init__(self, report: model.Report) -> None:
        self._report = report

    def to_dict(self) -> dict[str, Any]:
        """The JSON report, as plain dicts and lists."""
        return to_dict(self._report)

    def __repr__(self) -> str:
        width = min(shutil.get_terminal_size((USUAL_WIDTH, 0)).columns, WIDEST)
        return render_text(self._report, width).rstrip("\n")

    def _repr_html_(self) -> str:
        from truestep.report.html import render_html

        with Apart():
            page = render_html(self._report)
        # A frame keeps the page's styles and the notebook's apart. Viewers that drop it keep the text.
        return (
            '<iframe title="truestep report" allow="clipboard-write" '
            'style="width:100%;height:720px;border:0;border-radius:8px" '
            f'srcdoc="{escape(page)}"></iframe>'
            f"<details><summary>As text</summary><pre>{escape(render_text(self._report))}</pre></details>"
        )
