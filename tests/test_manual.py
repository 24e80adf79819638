"""Each page's Python blocks run, in order, as one script."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BLOCKS = {
    page.stem: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (
        blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    )
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_jm.ConvergenceWarning")
@pytest.mark.parametrize("page", BLOCKS)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {"__name__": "__main__"})
