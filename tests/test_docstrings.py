"""Every public callable is in the reference, with a docstring that matches its signature."""

import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import pymc_jm as jm
from pymc_jm import errors

REFERENCE = (Path(__file__).resolve().parents[1] / "docs" / "api.md").read_text("utf-8")
DIRECTIVE = re.compile(r"^\.\. auto\w+:: pymc_jm\.(\S+)(\n +:members:.*)?", re.MULTILINE)
# Users never construct these, so they have attributes in place of parameters.
RESULTS = (
    "Assessment",
    "Forecast",
    "MLFit",
    "Ratio",
    "Report",
    "Simulation",
    "Stack",
    "ExportedModel",
)
MAIN = [
    "JointModel",
    *(f"JointModel.{name}" for name in ("fit", "summary", "predict_event", "score", "forecast")),
    *("Marker", "Event", "steps", "fit_ml", "report"),
]


def listed(name, members):
    """A directive's callables, by name."""
    found = pkgutil.resolve_name(f"pymc_jm.{name}")
    if inspect.ismodule(found):
        own = [n for n, x in vars(found).items() if getattr(x, "__module__", "") == found.__name__]
        return {k: v for n in own if n[0] != "_" for k, v in listed(f"{name}.{n}", members).items()}
    chosen = re.findall(r"\w+", members)[1:] or [n for n in vars(found) if members and n[0] != "_"]
    methods = {f"{name}.{n}": getattr(found, n) for n in chosen}
    return {name: found} | {n: method for n, method in methods.items() if inspect.isroutine(method)}


PUBLIC = {k: v for directive in DIRECTIVE.findall(REFERENCE) for k, v in listed(*directive).items()}


def faults(name, function):
    text = inspect.getdoc(function)
    if not text:
        return ["no docstring"]
    if inspect.isclass(function) and issubclass(function, Exception):
        return []
    sections, signature = NumpyDocString(text), inspect.signature(function)
    if name in RESULTS:
        return [] if sections["Attributes"] else ["no Attributes"]
    arguments = [p for p in signature.parameters.values() if p.name != "self"]
    entries = sections["Parameters"] + sections["Other Parameters"]
    documented = {word for entry in entries if entry.desc for word in re.findall(r"\w+", entry.name)}
    found = [f"{n} is undocumented" for n in {p.name for p in arguments} - documented]
    found += [f"{n} is no argument" for n in documented - {p.name for p in arguments}]
    # Only arguments that go on to another library may be open-ended, and they are named for it.
    is_open = [p for p in arguments if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    found += [f"{p} hides arguments" for p in is_open if not p.name.endswith("_kwargs")]
    if inspect.isroutine(function):
        result = sections["Returns"] + sections["Yields"]
        if signature.return_annotation not in (None, "None") and not (result and result[0].desc):
            found.append("no result")
        can_fail = name.startswith("JointModel.") or re.search(
            r"^ +raise ", inspect.getsource(function), re.M
        )
        if can_fail and not sections["Raises"]:
            found.append("no errors")
    if name in MAIN and not sections["Examples"]:
        found.append("no example")
    return found


def test_every_public_callable_is_documented():
    assert set(MAIN) <= set(PUBLIC)
    assert not {name: found for name, function in PUBLIC.items() if (found := faults(name, function))}


def test_the_check_finds_each_fault():
    def steps(shown, hidden, **options) -> int:
        """A summary.

        Parameters
        ----------
        shown, stale, **options
            Something.
        """
        raise ValueError

    assert faults("steps", steps) == [
        "hidden is undocumented",
        "stale is no argument",
        "**options hides arguments",
        "no result",
        "no errors",
        "no example",
    ]


def test_exports_are_complete_and_in_the_reference():
    problems = [
        name for name, x in inspect.getmembers(errors, inspect.isclass) if issubclass(x, Exception)
    ]
    assert {*RESULTS, *problems, "__version__"} <= set(jm.__all__)
    exported = [
        getattr(module, name) for module in (jm, jm.kernels, jm.proposals) for name in module.__all__
    ]
    assert not [x for x in exported if callable(x) and x not in PUBLIC.values()]


@pytest.mark.slow
def test_examples_run(tmp_path, monkeypatch):
    """In the reference's order, as one session."""
    monkeypatch.chdir(tmp_path)
    names = {"jm": jm}
    for name, function in PUBLIC.items():
        for example in doctest.DocTestParser().get_examples(inspect.getdoc(function)):
            exec(compile(example.source, name, "exec"), names)
    assert "posterior" in names["idata"]
