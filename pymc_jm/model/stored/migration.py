"""Descriptions that earlier releases stored, rewritten in the present format."""

import re
from typing import Any

import numpy as np

from pymc_jm.formulas.grammar import label, parse

type Json = dict[str, Any]

FORMAT_1_ALPHA = "Normal: 0, SD 2.5 per SD of the marker"


def from_format_1(description: Json) -> Json:
    """Format 1 kept its choices among the formulas' facts, and some only in the priors' text."""
    texts, constants = description["priors"], description["prior constants"]
    submodels: dict[str, Json] = {}
    own: Json
    for name, marker in description["markers"].items():
        marker["formula"] = marker["formula"].replace("`", "")
        for option in marker.keys() & {"offset", "trials", "lower", "upper"}:
            marker[option] = "".join(label(parse(marker[option])).split())
        submodels[name] = {"splines": _predictor_splines(marker)}
        if "sigma" in marker:
            submodels[f"{name}_log_sigma"] = own = {"splines": _predictor_splines(marker["sigma"])}
            if flat := re.match(r"Normal: flat at (\S+),", texts[f"{name}_log_sigma_beta"]):
                own["level"] = float(flat[1])
    for name, event in description["events"].items():
        event["formula"] = event["formula"].replace("`", "")
        submodels[name] = own = {"splines": _splines(event["terms"])}
        own |= {"knots": event.pop("knots"), "centre": event.pop("centre")}
        if f"{name}_alpha" in texts:
            own |= {"association knots": event.pop("association_knots", {}), "rates": {}}
        if texts.get(f"{name}_alpha") == FORMAT_1_ALPHA:
            texts[f"{name}_alpha"] = "Normal: 0, SD 2.5 per SD of each term"
            own["association covariance"] = np.linalg.inv(constants[f"{name}_alpha"]).tolist()
    effects: Json = {"axes": np.eye(len(description["effects"])).tolist()}
    if "random_sd" not in constants:  # a prior of the user's has constants
        effects["scales"] = [float(x) for x in texts["random_sd"][len("HalfNormal([") : -2].split(",")]
    choices = {"submodels": submodels, "grouping": {"events": []}, "effects": effects}
    return description | {"format": 2, "choices": choices, "recorded": {}}


def _predictor_splines(predictor: Json) -> Json:
    designs = [predictor["fixed"], *predictor["random"], *predictor.get("clustered", [])]
    return {call: basis for design in designs for call, basis in _splines(design).items()}


def _splines(design: Json) -> Json:
    """Updates a design, and takes out each `ns`: the cardinal splines, rotated to sum to 0."""
    design["levels"] = {name.replace("`", ""): own for name, own in design["levels"].items()}
    splines = {}
    for call in [call for call in design["transforms"] if call.startswith("ns(")]:
        state = design["transforms"].pop(call)
        rotation = np.linalg.qr(np.transpose(state["constraints"]), mode="complete").Q
        splines[call] = {"knots": state["knots"], "values": rotation[:, 1:].tolist()}
    return splines
