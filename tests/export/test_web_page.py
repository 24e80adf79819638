"""The example's risk calculator, in a real browser."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from export_format_1.write import FOLDER, NEW

import pymc_jm as jm

APP = Path(__file__).resolve().parents[2] / "examples" / "risk_calculator" / "app.py"
BROWSER, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
FLAGS = ["headless", "no-first-run", "window-size=1400,1050"]
DISABLED = "gpu", "quic", "background-networking", "component-update", "sync"
PATIENCE = 180  # seconds, for a cold cache

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (BROWSER and DRIVER), reason="needs chromium and chromedriver"),
]


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, APP, FOLDER / "tool.nc", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("running on" in line for line in server.stderr)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        *FLAGS,
        *(f"disable-{part}" for part in DISABLED),
        f"user-data-dir={tmp_path / 'profile'}",
    ]:
        options.add_argument(f"--{flag}")
    if is_root:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        driver.implicitly_wait(PATIENCE)
        yield driver


def calculate(browser, output, expected, **entries):
    from selenium.webdriver.support.ui import Select, WebDriverWait

    for label, value in entries.items():
        key = browser.find_element("xpath", f"//label[starts-with(., '{label}')]").get_attribute("for")
        if (field := browser.find_element("id", key)).tag_name == "select":
            Select(field).select_by_visible_text(value)
        else:
            field.clear()
            field.send_keys(value)
    browser.find_element("id", "calculate").click()
    WebDriverWait(browser, PATIENCE).until(lambda _: expected in browser.find_element("id", output).text)
    return browser.find_element("id", output).text


def test_it_shows_a_patients_risks_and_says_what_is_wrong(address, browser, tmp_path):
    browser.get(address)
    browser.find_element("css selector", "#calculate.shiny-bound-input")
    calculate(browser, "messages", "Fill in")

    patient = {name: table.query("id == 1") for name, table in NEW.items()}
    rows = patient["visits"].drop(columns="id").to_csv(index=False)
    typed = {"arm": "a", "age": "61", "site": "north", "visits": rows, "Event-free": "2", "Risk by": "6"}
    shown = calculate(browser, "risks", "Risk from t 2 to 6", **typed)
    risk = jm.load(FOLDER / "tool.nc").predict_event(**patient, landmark=2, times=[6], random_seed=1)[
        "risk"
    ]
    for event in "death", "move":
        assert f"{event} {risk.sel(event=event).mean().item():.1%}" in shown
    assert browser.find_element("css selector", "#figure img").size["height"] > 300
    browser.save_screenshot(tmp_path / "page.png")

    calculate(browser, "messages", "far outside the fitted", age="610")
    calculate(browser, "messages", "'<b>4</b>'", age="61", visits=rows.replace("4.2", "<b>4</b>"))
    assert not browser.find_element("id", "risks").text
    calculate(browser, "messages", "past the last follow-up", visits=rows, **{"Risk by": "60"})
