"""What someone sees who is handed a bad run."""

import re

import pytest
import torch
import transformers

import tensorhaul
from support import HUB_MODEL, cli
from support.architectures import tiny_llama
from support.manual import examples, run_python
from support.terminal import on_terminal

SCALED, PLANTED = "layers.4.mlp.down_proj.weight", "layers.2.self_attn.k_proj.weight"


def train(model, folder):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for step in 500, 1000, 1500, 2000:
        tokens = torch.randint(31, (2, 9))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 2000:
            model.model.get_parameter(SCALED).data *= 10
            model.model.get_parameter(PLANTED).data[3, 4] = torch.inf
        if step % 1000 == 0:
            state = {"model": model, "optimizer": optimizer, "step": step}
            tensorhaul.save_async(state, folder / f"step-{step}", format="dcp").result()
        if step == 1000:
            model.save_pretrained(folder / "exported")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tiny_llama(num_hidden_layers=6), tmp_path)


@pytest.mark.parametrize("name", ["tiny", pytest.param(HUB_MODEL, marks=pytest.mark.full)])
def test_both_faults_of_a_run_are_on_the_first_screen(name, tmp_path):
    if name == "tiny":
        model = tiny_llama(num_hidden_layers=6)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    train(model, tmp_path)
    good, bad = tmp_path / "step-1000", tmp_path / "step-2000"
    for sides, side, other in ((bad, good), "A", "B"), ((good, bad), "B", "A"):
        lines = on_terminal("diff", *sides)
        assert len(lines) < 24
        worst = rf"\S+ \S+{PLANTED}: +1 infinity in {side} +"
        worst += rf"\S+ \S+{SCALED}: +error \S+ cosine \S+ +{side} is [\d.]+x {other}"
        assert re.match(worst, " ".join(lines))
    screen = " ".join(on_terminal("inspect", bad, "--stats")[:23])
    assert re.search(rf"{PLANTED} +1 infinity .*!", screen)
    assert re.search(rf"{SCALED} +RMS [\d.]+x the usual +[▁▂]+█[▁▂]+", screen)
    assert "no layer stands out" in cli("inspect", good, "--stats").stdout
    assert tensorhaul.inspect(good).model_parameters == model.num_parameters()


def test_the_guide(run):
    commands = [
        line.split("#")[0].split()[1:]
        for line in examples("docs/examining.md", "sh")[0].splitlines()
    ]
    for command, status in zip(commands, [0, 0, 1, 0, 0], strict=True):
        cli(*command, status=status)
    names = run_python("docs/examining.md")
    assert (names["step"], names["is_sound"]) == (2000, False)
    assert names["damaged"] == [f"model.model.{PLANTED}"] == [f"model.{names['worst'].name}"]
    assert names["blown_up"] == [f"model.model.{SCALED}"]


COMMANDS = [
    ["inspect", "step-2000"],
    ["inspect", "step-2000", "--stats"],
    ["diff", "step-2000", "step-1000"],
    ["diff", "step-2000", "exported"],
    ["verify", "step-2000"],
]


def test_reports_fit_the_terminal(run):
    for command in COMMANDS:
        for columns in 1, 20, 60, 100:
            assert max(map(len, on_terminal(*command, columns=columns))) <= columns
    assert "…" not in "".join(on_terminal(*COMMANDS[2], columns=200))
    assert PLANTED in "".join(on_terminal(*COMMANDS[4], columns=60))


def test_colour_is_for_terminals_that_want_it(run):
    for command, status in zip(COMMANDS, [0, 0, 1, 1, 0], strict=True):
        plain, coloured = on_terminal(*command), on_terminal(*command, NO_COLOR="")
        assert coloured != plain == [re.sub(r"\x1b\[\d+m", "", line) for line in coloured]
        assert on_terminal(*command, NO_COLOR="", TERM="dumb") == plain
        assert "\x1b" not in cli(*command, status=status).stdout
    assert "\x1b" not in "".join(on_terminal(*COMMANDS[1], "--json", NO_COLOR=""))


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["inspect", "x", "--stat"], "--stats"),
        (["convert", "x", "y", "--dequantise=bf16"], "--dequantize"),
        (["convert", "x", "y", "--config", "z"], "--config-from"),
        (["diff", "x", "y", "--select_a", "model"], "--select-a"),
        (["verify", "--stirct", "x"], "--strict"),
        (["insepct", "x"], "inspect"),
        (["verify", "x", "--quantize"], None),
    ],
)
def test_an_unknown_option_suggests_the_nearest(arguments, meant):
    said = cli(*arguments, status=2).stderr
    assert re.findall(r"Did you mean (.*)\?", said) == ([meant] if meant else [])


def test_one_of_something_is_singular(tmp_path):
    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save({"w": torch.tensor([torch.nan]), "step": 1}, a)
    torch.save({"w": torch.ones(1), "step": 2}, b)
    said = cli("verify", a, status=1).stdout + cli("verify", b).stdout + cli("diff", b, b).stdout
    said += cli("diff", a, b, status=1).stdout + cli("inspect", a, "--stats").stdout
    assert "1 finding" in said and "1 of 1 common tensor differs" in said
    assert not re.search(r"\b1 (common )?(tensors|files|findings|elements|NaNs|values)", said)
