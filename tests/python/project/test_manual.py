"""The manual's examples run, and its links lead somewhere."""

import os
import re

import pytest

from support import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/models.md", "docs/serving.md"]
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    os.symlink(ROOT / "samples", tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"`[^`]*`", "", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page}: {path}#{anchor}"


def test_each_guarantee_names_tests_that_exist():
    rows = re.findall(r"^\| .* \|$", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE)
    claims = [row for row in rows if "Shown by" not in row]
    assert claims
    for claim in claims:
        tests = re.findall(r"\[([\w.]+)\]\(\.\./(tests/[^)]+)\)", claim)
        assert tests, claim
        for name, path in tests:
            definition = f"({name.replace('.', ', ')})" if "." in name else f"def {name}("
            assert definition in (ROOT / path).read_text(), name
