"""A web page that takes one patient's visits and shows their risks, from any exported model.

    pip install shiny
    python examples/risk_calculator/app.py tool.nc

It listens on this computer alone, and stores nothing that is typed into it.
"""

import argparse
import base64
import io
import warnings
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from shiny import App, Inputs, reactive, render, req, run_app, ui

import pymc_jm as jm

PATIENT = "this patient"
SEED = 1  # so that the same entries always give the same risks


def names_in(tool: jm.ExportedModel, table: str) -> list[str]:
    return [column for home, column in tool.columns.index if home == table]


def pasted_tables(tool: jm.ExportedModel) -> dict[str, list[str]]:
    """The columns of the visits and of any intervals at risk."""
    homes = tool.columns.index.unique("table").drop("subjects", errors="ignore")
    return {home: [tool.time] * (home == "visits") + names_in(tool, home) for home in homes}


def covariate_input(key: str, name: str, column: pd.Series) -> ui.Tag:
    """It starts empty, so that no risk rests on a value that nobody chose."""
    if column["labels"]:
        return ui.input_select(key, name, {"": "", **dict(enumerate(map(str, column["labels"])))})
    if column["labels"] is not None:  # the file holds none of this column's labels
        return ui.input_text(key, name)
    hint = (
        "" if pd.isna(column["low"]) else f" (fitted from about {column['low']:g} to {column['high']:g})"
    )
    return ui.input_numeric(key, name + hint, None)


def page(tool: jm.ExportedModel) -> ui.Tag:
    covariates = [
        covariate_input(f"covariate_{k}", name, tool.columns.loc["subjects", name])
        for k, name in enumerate(names_in(tool, "subjects"))
    ]
    tables = [
        ui.input_text_area(f"table_{k}", f"{name}, one on each line", ", ".join(columns) + "\n", rows=6)
        for k, (name, columns) in enumerate(pasted_tables(tool).items())
    ]
    sidebar = ui.sidebar(
        *covariates,
        *tables,
        ui.input_numeric("landmark", f"Event-free at {tool.time}", None),
        ui.input_numeric("horizon", f"Risk by {tool.time} (at most {tool.follow_up[1]:g})", None),
        ui.input_action_button("calculate", "Calculate", class_="btn-primary"),
        width=340,
    )
    outputs = ui.output_ui("messages"), ui.output_ui("risks"), ui.output_ui("figure")
    return ui.page_sidebar(sidebar, *outputs, ui.pre(repr(tool)), title="Risk calculator")


def read_table(text: str) -> pd.DataFrame:
    """Separated by commas, or by tabs as it is when pasted from a spreadsheet."""
    rows = pd.read_csv(io.StringIO(text.replace("\t", ",")), skipinitialspace=True, index_col=False)
    return rows.rename(columns=str.strip)


def entries(tool: jm.ExportedModel, inputs: Inputs) -> dict[str, Any]:
    """What has been typed, as the arguments of a prediction."""
    patient = {tool.subject: PATIENT}
    for k, name in enumerate(names_in(tool, "subjects")):
        value, labels = inputs[f"covariate_{k}"](), tool.columns.loc["subjects", name]["labels"]
        if value in (None, ""):
            raise jm.DataError(f"Fill in {name}.")
        if labels:
            value = labels[int(value)]
        # As a declared factor, a label such as "2" is not taken for a mistyped number.
        patient[name] = pd.Categorical([value]) if isinstance(value, str) else value
    if inputs.landmark() is None or inputs.horizon() is None:
        raise jm.DataError("Fill in both times.")
    tables = {
        name: read_table(inputs[f"table_{k}"]()).assign(**{tool.subject: PATIENT})
        for k, name in enumerate(pasted_tables(tool))
    }
    return {
        "subjects": pd.DataFrame(patient, index=[0]),
        "visits": tables.pop("visits", None),
        "intervals": tables,
        "landmark": inputs.landmark(),
        "random_seed": SEED,
    }


def risk_table(tool: jm.ExportedModel, task: dict[str, Any], horizon: float) -> pd.DataFrame:
    risk = tool.predict_event(times=[horizon], **task)["risk"].isel(subject=0, time=0)
    draws = risk.stack(sample=("chain", "draw")).to_pandas()
    lower, upper = draws.quantile([0.025, 0.975], axis=1).to_numpy()
    heading = f"Risk from {tool.time} {task['landmark']:g} to {horizon:g}"
    return pd.DataFrame(
        {
            "Event": draws.index,
            heading: [f"{mean:.1%}" for mean in draws.mean(axis=1)],
            "95% interval": [f"{a:.1%} to {b:.1%}" for a, b in zip(lower, upper, strict=True)],
        }
    )


def figure_address(tool: jm.ExportedModel, task: dict[str, Any], horizon: float) -> str:
    """The figure as a data URL. Shiny's own renderer would change its layout."""
    figure = tool.plot_patient(PATIENT, horizon=horizon, draws=400, **task).viz["figure"].item()
    figure.suptitle("Means, with 95% intervals")
    figure.savefig(png := io.BytesIO(), dpi=100)
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def calculator(tool: jm.ExportedModel) -> App:
    def server(inputs: Inputs) -> None:
        @reactive.calc
        @reactive.event(inputs.calculate)
        def answer() -> dict[str, Any]:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", jm.DataWarning)
                warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop a row's end
                try:
                    task, horizon = entries(tool, inputs), inputs.horizon()
                    table = risk_table(tool, task, horizon)
                    figure = figure_address(tool, task, horizon)
                except (ValueError, pd.errors.ParserWarning) as error:
                    return {"messages": [str(error)]}
            slips = [str(w.message) for w in caught if issubclass(w.category, jm.DataWarning)]
            return {"messages": list(dict.fromkeys(slips)), "table": table, "figure": figure}

        @render.ui
        def messages() -> ui.TagList:
            return ui.TagList(
                *(ui.div(text, class_="alert alert-warning") for text in answer()["messages"])
            )

        @render.ui
        def risks() -> ui.HTML:
            req("table" in answer())
            return ui.HTML(
                answer()["table"].to_html(index=False, classes="table w-auto", border=0, justify="left")
            )

        @render.ui
        def figure() -> ui.Tag:
            req("figure" in answer())
            return ui.img(src=answer()["figure"], alt="Trajectories and risks", class_="img-fluid")

    return App(page(tool), server)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="from model.export")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    plt.switch_backend("agg")
    run_app(calculator(jm.load(arguments.file)), host="127.0.0.1", port=arguments.port)
