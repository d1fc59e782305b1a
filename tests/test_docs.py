import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if SNIPPET.search(page.read_text("utf-8"))
]


@pytest.mark.promotes
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    """A page's Python blocks are one program, which holds its own assertions."""
    monkeypatch.chdir(tmp_path)
    program = "\n".join(SNIPPET.findall(page.read_text("utf-8")))
    exec(compile(program, str(page), "exec"), {"__name__": "__main__"})
