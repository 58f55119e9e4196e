"""The manual's examples run, and its links lead somewhere."""

import os
import re

import pytest
import torch
import transformers

import tensorhaul
from support import ROOT, assert_same_bits, assert_same_tensors, read_folder
from support.manual import examples, run_python, run_shell

SAMPLE = ROOT / "samples/tiny-fp8"


@pytest.fixture(autouse=True)
def in_a_clone(tmp_path, monkeypatch):
    os.symlink(ROOT / "samples", tmp_path / "samples")
    monkeypatch.chdir(tmp_path)


def test_the_readme_loads_resumes_and_exports(tmp_path):
    assert [run_python("README.md")["step"] for _ in range(2)] == [0, 1]
    commands = examples("README.md", "sh")[0].splitlines()
    run_shell("\n".join(line for line in commands if line.startswith("tensorhaul ")))
    assert_same_tensors(read_folder(tmp_path / "hf"), tensorhaul.load(SAMPLE))


def test_loading_a_model():
    logits = run_python("docs/models.md")["logits"]
    tensorhaul.convert(SAMPLE, "plain", dequantize=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained("plain")
    assert_same_bits(logits, expected(torch.tensor([[1, 2, 3]])).logits)


def test_the_python_reference():
    names = run_python("docs/python.md")
    assert_same_bits(names["rows"], names["weight"].read(dtype=torch.float32)[192:])
    assert tensorhaul.load("head.pt")["step"] == 7


def test_the_drop_in_for_safetensors(tmp_path):
    run_python("docs/serving.md")
    copy = tmp_path / "copy.safetensors"
    assert_same_tensors(*(tensorhaul.load(path, dequantize=False) for path in (copy, SAMPLE)))


def test_the_drop_ins_for_dcp():
    state_dict = {"weight": torch.arange(6.0)}
    ((name, weight),) = run_python("docs/drop-ins.md", state_dict=state_dict)["state"].items()
    assert_same_bits(weight, tensorhaul.open(SAMPLE)[name].read(dtype=torch.float32))
    assert_same_tensors(tensorhaul.load("step-1000"), state_dict)


def test_passing_a_batch():
    names = run_python("docs/packed-buffers.md")
    assert [len(buffer) for buffer in names["buffers"]] == names["sizes"]
    for decoded, sample in zip(names["decoded"], names["samples"], strict=True):
        assert_same_bits(decoded["tokens"], sample["tokens"])
        assert decoded["reward"] == sample["reward"]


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
