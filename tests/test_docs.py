"""The manual's programs run, and what it quotes is what the code says."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {x.name: x.read_text("utf-8") for x in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(text: str, language: str) -> list[str]:
    return [code for own, code in BLOCK.findall(text) if own == language]


def sections(page: str) -> dict[str, str]:
    _, *parts = re.split(r"^## (.*)\n", PAGES[page], flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def programs() -> Iterator[tuple[str, str]]:
    """A page is one program, but a reader of `moving.md` follows only one of its sections."""
    for page in sorted(PAGES):
        parts = sections(page) if page == "moving.md" else {"": PAGES[page]}
        for title, text in parts.items():
            if blocks(text, "python"):
                yield f"{page} {title}".strip().replace(" ", "-"), text


PROGRAMS = dict(programs())


def without_places(text: str) -> str:
    return re.sub(r"\S+:\d+", "FILE:LINE", text)


@pytest.mark.promotes
@pytest.mark.parametrize("name", PROGRAMS)
def test_snippets_run(name, tmp_path, monkeypatch, capsys):
    """The Python blocks hold their own assertions, and an `output` block is what they print."""
    monkeypatch.chdir(tmp_path)
    program = "\n".join(blocks(PROGRAMS[name], "python"))
    exec(compile(program, name, "exec"), {"__name__": "__main__"})
    printed = without_places(capsys.readouterr().out)
    for output in blocks(PROGRAMS[name], "output"):
        assert without_places(output) in printed


def test_no_python_escapes_the_tests():
    for page, text in PAGES.items():
        for language, code in BLOCK.findall(text):
            assert language in ("python", "output", "sh", "text"), page
            assert language == "python" or not re.search(r"^(import|from) ", code, re.M), page
        prose = BLOCK.sub("", text)
        assert "```" not in prose and "\n\n    " not in prose, f"{page} has an indented block"


def test_quoted_messages_are_in_the_source():
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("jsparse/**/*.py"))
    # Without docstrings and comments, and with strings of several lines joined.
    source = re.sub(r'(?s:""".*?""")|# .*|"\n +f?"', "", source)
    table = sections("troubleshooting.md")["Messages from jsparse"]
    quotes = re.findall(r'"(.*?)"', " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []


def test_the_readme_lists_the_pages_in_the_manuals_order():
    nav = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))
    assert re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", sections("README.md")["Manual"], re.M) == nav


def test_the_page_on_a_new_jax_names_files_and_tests_that_exist():
    tests = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    names = re.findall(r"`(test_\w+)`", PAGES["new-jax.md"])
    files = re.findall(r"`([\w/]+\.py)`", PAGES["new-jax.md"])
    assert names and files
    assert [name for name in names if f"def {name}(" not in tests] == []
    folders = (ROOT, ROOT / "jsparse", ROOT / "tests")
    assert [file for file in files if not any((x / file).exists() for x in folders)] == []
