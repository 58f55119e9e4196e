"""ZeRO's steps, against the masters that the live engine held."""

import shutil
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, cli, read_folder
from support.trainers import FIXTURES

RUNS = sorted(path.name for path in FIXTURES.glob("[zu]*"))


def answer_of(name):
    return load_file(FIXTURES / name / "answer.safetensors")


def copy_of(name, tmp_path):
    """The folder of the run's step."""
    run = shutil.copytree(FIXTURES / name / "run", tmp_path / "run")
    return next(path for path in run.iterdir() if path.is_dir())


def edit(path, change):
    """The classes of DeepSpeed stay inert on the way."""
    state = tensorhaul.load(path)
    change(state)
    tensorhaul.save(state, path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_and_its_step_give_the_masters(name, tmp_path):
    step, answer = copy_of(name, tmp_path), answer_of(name)
    assert_same_tensors(tensorhaul.load(step), answer)
    assert_same_tensors(tensorhaul.load(step.parent), answer)
    for key, lazy in tensorhaul.open(step).items():
        if lazy.ndim == 2:
            assert_same_bits(lazy[1::2, 2:-1], answer[key][1::2, 2:-1], key)
    cli("verify", step.parent)


@pytest.mark.parametrize("name", sorted(set(RUNS) - {"zero2-without-frozen"}))
def test_a_run_becomes_the_model(name, tmp_path):
    base, answer = FIXTURES / name / "base", answer_of(name)
    printed = cli("convert", FIXTURES / name / "run", tmp_path / "hf", "--config-from", base)
    assert printed.stderr == ""
    expected = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(base))
    assert not expected.load_state_dict(answer, strict=False).missing_keys
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.float32)
    tokens = torch.arange(3, 20)[None]
    assert_same_bits(model(tokens).logits, expected(tokens).logits)
    assert ("lm_head.weight" in read_folder(tmp_path / "hf")) != model.config.tie_word_embeddings


def test_frozen_weights_that_were_not_saved_are_missed(tmp_path):
    fixture = FIXTURES / "zero2-without-frozen"
    printed = cli("convert", fixture / "run", tmp_path / "hf", "--config-from", fixture / "base")
    assert "up_proj" in printed.stderr


def test_a_trainers_step_brings_its_config_and_not_its_marks(tmp_path):
    run = copy_of("zero3-bf16", tmp_path).parent
    shutil.copy(FIXTURES / "zero3-bf16/base/config.json", run)
    (run / "latest").write_text("./global_step2/\r\n", "utf-8-sig")
    assert cli("convert", run, tmp_path / "hf", "--dtype", "bf16").stderr == ""
    names = sorted(path.name for path in (tmp_path / "hf").iterdir())
    assert names == ["config.json", "model.safetensors", "model.safetensors.index.json"]
    (run / "latest").write_text("../run/global_step9")
    with pytest.raises(tensorhaul.NotFoundError, match=r"latest: names the step '\.\./run/"):
        tensorhaul.open(run)


@pytest.mark.parametrize("name", ["zero1-fp32", "zero2-bf16", "zero3-bf16", "universal3"])
def test_each_missing_file_of_a_rank_is_named(name, tmp_path):
    files = sorted(copy_of(name, tmp_path).glob("*zero_pp_rank_*"))
    assert len(files) > 1
    for file in files:
        file.rename(tmp_path / "aside")
        with pytest.raises(tensorhaul.NotFoundError, match=f"{file.name}: the file of rank"):
            tensorhaul.open(tmp_path / "run")
        (tmp_path / "aside").rename(file)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_03-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe"),
        ("bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt", "only 3 ranks"),
    ],
)
def test_other_cuts_are_refused_by_name(entry, cause, tmp_path):
    step = copy_of("zero2-bf16", tmp_path)
    shutil.copy(step / "mp_rank_00_model_states.pt", step / entry)
    with pytest.raises(tensorhaul.Error, match=f"(?=.*{entry}).*{cause}"):
        tensorhaul.open(step)


@pytest.mark.parametrize("name", ["zero2-bf16", "zero3-bf16"])
@pytest.mark.parametrize("change", ["drop", "add"])
def test_partitions_that_do_not_fit_are_refused(name, change, tmp_path):
    def change_shapes(state):
        group = state["param_shapes"][0]
        group.popitem() if change == "drop" else group.update(more=(70,))

    edit(min(copy_of(name, tmp_path).glob("*model_states.pt")), change_shapes)
    with pytest.raises(tensorhaul.CorruptError, match="do not fit the model's parameters"):
        tensorhaul.open(tmp_path / "run")


def test_a_tie_that_is_not_listed(tmp_path):
    file = copy_of("zero2-bf16", tmp_path / "2") / "mp_rank_00_model_states.pt"
    edit(file, lambda state: state.pop("shared_params"))
    assert_same_tensors(tensorhaul.load(file.parent), answer_of("zero2-bf16"))
    file = min(copy_of("zero3-bf16", tmp_path / "3").glob("*model_states.pt"))
    edit(file, lambda state: state.pop("shared_params"))
    with pytest.warns(UserWarning, match=r"no values for 'lm_head\.weight'"):
        assert "lm_head.weight" not in tensorhaul.open(file.parent)


def test_compressed_storages_are_no_ties(tmp_path):
    """Each of them starts at offset 0 of a source of its own."""
    answer = answer_of("zero2-bf16")
    answer["buffer"] = torch.full(answer["model.norm.weight"].shape, 7.0)
    file = copy_of("zero2-bf16", tmp_path) / "mp_rank_00_model_states.pt"
    edit(file, lambda state: state["module"].update(buffer=answer["buffer"]))
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in records.items():
            archive.writestr(name, contents)
    assert_same_tensors(tensorhaul.load(file.parent), answer)


@pytest.mark.parametrize("name", ["zero2-bf16", "zero3-bf16"])
def test_a_damaged_master_is_found(name, tmp_path):
    file = min(copy_of(name, tmp_path).glob("*optim_states.pt"))
    data = bytearray(file.read_bytes())
    data[data.index(answer_of(name)["model.embed_tokens.weight"][1].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert "checksum" in cli("convert", file.parent, tmp_path / "out", status=2).stderr


def test_the_models_file_alone_opens_as_it_was_saved(tmp_path):
    step = copy_of("zero2-bf16", tmp_path)
    for file in step.glob("*optim_states.pt"):
        file.unlink()
    assert tensorhaul.open(step)["module.model.norm.weight"].dtype == torch.bfloat16
