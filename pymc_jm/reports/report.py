"""One verdict on a run, as text, in a notebook, or as a page of its own."""

import base64
import html
import io
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import xarray as xr

from pymc_jm.errors import ResultError
from pymc_jm.reports import convergence
from pymc_jm.reports.plots import as_text

PLOTTED = 6
STYLE = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:70em;margin:2em auto;padding:0 1em}"
    "table{border-collapse:collapse;border:0}"
    "td,th{padding:.15em .8em;border:0;border-bottom:1px solid #ddd}"
    "td{text-align:right}tbody th{text-align:left;font-weight:400}img{max-width:100%}"
)


class Report:
    """Diagnostics of a run.

    Attributes
    ----------
    ok
        Whether nothing is wrong.
    findings
        Each with a `fault`, its `detail` and a `remedy`.
    parameters, steps
        ArviZ's MCSE, ESS and R-hat of each parameter, and each step's acceptance.
    """

    def __init__(self, idata: xr.DataTree, var_names: Sequence[str] | None) -> None:
        if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
            raise ResultError("Expected a result of `pm.sample` or `fit()`, with a posterior group.")
        posterior = idata["posterior"].to_dataset()
        size = posterior.sizes["chain"] * posterior.sizes["draw"]
        small = convergence.small_variables(posterior)
        names = [var_names] if isinstance(var_names, str) else list(var_names or small or posterior)
        if unknown := sorted(map(str, set(names) - set(posterior))):
            raise ResultError(f"The posterior has no {unknown}; it has {list(posterior)}.")
        skipped = ", ".join(str(name) for name in posterior if name not in names)
        self._note = f"Not checked: {skipped}. Name them in `var_names`." if skipped else ""
        self._draws = convergence.as_rows(posterior[names])
        self.parameters = convergence.diagnostics(self._draws)
        stats = idata["sample_stats"].to_dataset() if "sample_stats" in idata else xr.Dataset()
        self.steps = convergence.step_table(stats)
        self.findings = list(convergence.chain_findings(self._draws, self.parameters))
        self.findings += convergence.step_findings(self.steps, self.parameters, size)
        self.ok = not self.findings

    @property
    def verdict(self) -> str:
        if not self.ok:
            faults = dict.fromkeys(finding.fault for finding in self.findings)
            return f"Do not use these draws yet: {', '.join(faults)}."
        ess = self.parameters[["ess_bulk", "ess_tail"]].min(axis=None)
        r_hat = self.parameters["r_hat"].max()
        return f"No problem found: R-hat is at most {r_hat:.3f}, and ESS at least {ess:.0f}."

    def _tables(self, render: str) -> list[str]:
        formats = dict.fromkeys(["ess_bulk", "ess_tail"], "{:.0f}".format) | {"r_hat": "{:.3f}".format}
        tables = [(self.parameters, formats), (self.steps, {})]
        options = {"float_format": "{:.3g}".format}
        return [getattr(table, render)(formatters=f, **options) for table, f in tables if len(table)]

    def __repr__(self) -> str:
        findings = "\n".join([self.verdict, *(f"- {finding}" for finding in self.findings)])
        return "\n\n".join([findings, *self._tables("to_string"), self._note]).rstrip()

    def _repr_html_(self) -> str:
        findings = "".join(f"<li>{html.escape(str(finding))}</li>" for finding in self.findings)
        tables = "<br>".join(self._tables("to_html"))  # pandas escapes the labels
        verdict, note = html.escape(self.verdict), html.escape(self._note)
        content = f"<p><b>{verdict}</b></p><ul>{findings}</ul>{tables}<p>{note}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def save(self, path: str | PathLike) -> None:
        """Write one self-contained HTML page, with plots of the slowest parameters.

        Parameters
        ----------
        path
            The file, which is replaced if it exists.
        """
        import arviz as az  # the plotting libraries are slow to import, and most uses need none
        import matplotlib.pyplot as plt

        slowest = self.parameters["ess_bulk"].fillna(0).sort_values().index
        moves = (np.ptp(self._draws.sel(parameter=slowest).to_numpy(), axis=1) > 0).all(axis=0)
        moving = slowest[moves]
        sections = []
        for title, plot, labels in [
            ("Traces", az.plot_trace, slowest),
            ("Ranks", az.plot_rank, moving if self._draws.sizes["chain"] > 1 else []),
            ("Autocorrelation", az.plot_autocorr, moving),
        ]:
            if not len(labels) or self._draws.sizes["draw"] < 8:
                continue
            # A DataTree's names cannot hold a slash.
            names = {p: as_text(p).replace("/", "\u2215") for p in labels[:PLOTTED]}
            draws = self._draws.sel(parameter=list(names)).to_dataset("parameter").rename(names)
            size = {"figsize": (13, 2.8 * math.ceil(len(names) / 3)), "layout": "constrained"}
            collection = plot(draws, backend="matplotlib", col_wrap=3, figure_kwargs=size)
            figure = collection.get_viz("figure")
            figure.savefig(image := io.BytesIO(), format="png", dpi=100)
            plt.close(figure)
            source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
            sections.append(f"<h2>{title} of the slowest parameters</h2>")
            sections.append(f'<img alt="{title}" src="{source}">')
        head = f'<meta charset="utf-8"><title>Sampling report</title><style>{STYLE}</style>'
        body = f"<h1>Sampling report</h1>{self._repr_html_()}{''.join(sections)}"
        page = f'<!DOCTYPE html><html lang="en"><head>{head}</head><body>{body}</body></html>'
        Path(path).write_text(page, "utf-8")


def report(idata: xr.DataTree, var_names: Sequence[str] | None = None) -> Report:
    """Diagnose any PyMC run.

    Parameters
    ----------
    idata
        A result of `fit` or of `pm.sample`.
    var_names
        The variables to check. By default, those per subject or over 100 elements are left out.

    Returns
    -------
    Report
        It prints its verdict and tables, and `save` writes them as a page.

    Raises
    ------
    ResultError
        If there is no posterior, or it lacks one of `var_names`.

    Examples
    --------
    >>> verdict = jm.report(idata).verdict
    """
    return Report(idata, var_names)
