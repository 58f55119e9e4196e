"""DCP folders and per-rank files, beyond the contract."""

import argparse
import collections
import fractions
import io
import json
import pickle
import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from format_support import assert_same, dcp_load, dcp_save, flip_bit, report

import tensorhaul
import tensorhaul.dcp
from support import cli

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def nested():
    torch.manual_seed(0)
    return {
        "model": {"a.b": torch.randn(4, 6).t(), "z": torch.randn(3, dtype=torch.complex64).conj()},
        "image": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}, torch.ones(1)],
        "pair": (torch.ones(2), 3),
        "args": argparse.Namespace(seed=1),
    }


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def weights_of(gloo_run):
    saved = torch.load(gloo_run / "fsdp.pt")["model"]
    return {name.removeprefix("_orig_mod."): tensor for name, tensor in saved.items()}


def assert_transformers_loads(folder, weights):
    model, info = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_same(dict(model.state_dict()), weights)
    return model


def test_the_tree_strides_and_bytes_items(tmp_path):
    assert_same(tensorhaul.load(dcp_save(nested(), tmp_path / "theirs")), nested())
    assert_same(tensorhaul.load(tmp_path / "theirs" / ".metadata"), nested())
    tensorhaul.save(nested(), tmp_path / "ours", format="dcp")
    assert_same(dcp_load(tmp_path / "ours"), nested())


def test_subclasses_of_dict_are_flattened_as_torch_does(tmp_path):
    tree = collections.defaultdict(list, w=torch.ones(2), milestones=collections.Counter([30, 80]))
    torch.save(tree, tmp_path / "in.pt")
    tensorhaul.convert(tmp_path / "in.pt", tmp_path / "ours", to="dcp")
    assert_same(dcp_load(tmp_path / "ours"), dcp_load(dcp_save(tree, tmp_path / "theirs")))


def test_tensors_that_are_attributes_get_keys_of_their_own(tmp_path):
    weight, tree = torch.ones(4), collections.OrderedDict()
    weight.scale, tree.extra = torch.full((1,), 2.0), torch.arange(3)
    tree.update(w=weight, pair=(weight.clone(), 1))
    torch.save(tree, tmp_path / "in.pt")
    tensorhaul.convert(tmp_path / "in.pt", tmp_path / "converted", to="dcp")
    tensorhaul.save(tree, tmp_path / "saved", format="dcp")
    for name in "converted", "saved":
        wanted = {**tree, "w.scale": weight.scale, "extra": tree.extra}
        assert_same(dcp_load(tmp_path / name), wanted)


def test_a_chunk_that_safetensors_mode_dropped_is_not_replaced_by_another(gloo_run):
    with pytest.raises(tensorhaul.CorruptError, match=r"'w' at \[\d+, 0\], and not the one"):
        tensorhaul.load(gloo_run / "two-chunks")


def test_a_numbered_file_that_no_rank_has_is_reported(tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), {"a": 1, "b": 2}, save_distributed=True)
    dcp.save({"a": torch.ones(2), "b": torch.ones(3)}, storage_writer=writer, no_dist=True)
    assert report("inspect", tmp_path)["warnings"] == []
    (tmp_path / "shard-00001-model-00002-of-00002.safetensors").unlink()
    assert "of 2 numbered files, only 1" in report("inspect", tmp_path)["warnings"][0]


def test_a_model_folder_goes_to_dcp_and_back(gloo_run, tmp_path):
    cli("convert", gloo_run / "verl", tmp_path / "dcp", "--to", "dcp")
    (tmp_path / "dcp" / "__1_0.distcp").write_bytes(b"stale")
    cli("convert", tmp_path / "dcp", tmp_path / "hf")
    assert not list((tmp_path / "hf").glob("*.distcp"))
    assert_transformers_loads(tmp_path / "hf", weights_of(gloo_run))


def test_drop_in_reader_runs_no_pickle(tmp_path):
    folder = dcp_save({"odd": fractions.Fraction(1, 3), "io": io.BytesIO(b"ab")}, tmp_path / "dcp")
    reader, target = tensorhaul.dcp.FileSystemReader(folder), {"io": None}
    dcp.load(target, storage_reader=reader, no_dist=True)
    assert target["io"].getvalue() == b"ab"
    with pytest.raises(dcp.CheckpointException, match="fractions:Fraction"):
        dcp.load({"odd": None}, storage_reader=reader, no_dist=True)


def test_fsdp_with_its_optimizer(gloo_run):
    assert_same(tensorhaul.load(gloo_run / "fsdp"), torch.load(gloo_run / "fsdp.pt"))
    state = tensorhaul.load(gloo_run / "verl" / "optim_world_size_4_rank_2.pt")["state"]
    truth = torch.load(gloo_run / "fsdp.pt")["optim"]["state"]["model.embed_tokens.weight"]
    assert_same(state[0], truth)


def test_one_command_turns_a_run_into_a_model_without_reading_the_optimizer(gloo_run, tmp_path):
    run = shutil.copytree(gloo_run / "fsdp", tmp_path / "step-1000")
    for index, place in dcp.FileSystemReader(run).read_metadata().storage_data.items():
        if index.fqn.startswith("optim.state"):
            with open(run / place.relative_path, "r+b") as file:
                file.seek(place.offset)
                file.write(bytes(place.length))
    options = ["--select", "model", "--rename", "_orig_mod.*=*", "--dtype", "bf16"]
    cli("convert", run, tmp_path / "hf", *options, "--config-from", gloo_run / "base")
    weights = {name: tensor.bfloat16() for name, tensor in weights_of(gloo_run).items()}
    model = assert_transformers_loads(tmp_path / "hf", weights)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "hf/model.safetensors")
    assert (tmp_path / "hf/tokenizer.json").exists()
    cli("verify", run, status=1)


def test_per_rank_files_bring_their_config(gloo_run, tmp_path):
    assert "optim_world_size_4" in cli("convert", gloo_run / "verl", tmp_path / "hf").stderr
    assert_transformers_loads(tmp_path / "hf", weights_of(gloo_run))
    cli("diff", gloo_run / "verl", tmp_path / "hf")
    cli("convert", gloo_run / "verl/model_world_size_4_rank_1.pt", tmp_path / "by-file")
    assert_transformers_loads(tmp_path / "by-file", weights_of(gloo_run))


def test_a_head_that_was_trained_apart_is_untied(gloo_run, tmp_path):
    weights = weights_of(gloo_run)
    weights["lm_head.weight"] = weights["lm_head.weight"] + 1
    torch.save(weights, tmp_path / "in.pt")
    done = cli("convert", tmp_path / "in.pt", tmp_path / "hf", "--config-from", gloo_run / "base")
    assert "tie_word_embeddings" in done.stderr
    assert json.loads((tmp_path / "hf/config.json").read_text())["tie_word_embeddings"] is False
    assert_transformers_loads(tmp_path / "hf", weights)


@pytest.mark.parametrize(
    ("folder", "lost", "words"),
    [
        ("dcp", "__1_0.distcp", "__1_0.distcp"),
        ("dcp", ".metadata", "no .metadata"),
        ("dcp-rank-local", "__1.metadata", "__1.metadata is missing"),
        ("dcp-rank-local", "__3.metadata", "__3.metadata is missing"),
        ("hf-pieces", "shard-00002-model-00001-of-00001.safetensors", "hole"),
        ("ranks", "model_world_size_4_rank_3.pt", "rank 3 of 4"),
    ],
)
def test_a_missing_part_is_an_error(gloo_run, tmp_path, folder, lost, words):
    copy = shutil.copytree(gloo_run / folder, tmp_path / "copy")
    (copy / lost).unlink()
    with pytest.raises(tensorhaul.Error, match=words):
        tensorhaul.open(copy)
    assert words in cli("verify", copy, status=1).stdout


def test_overlapping_chunks_are_an_error(gloo_run, tmp_path):
    def grow(metadata):
        metadata.state_dict_metadata["rows"].chunks[0].sizes = torch.Size([5, 5])
        metadata.state_dict_metadata["rows"].chunks[1].sizes = torch.Size([3, 5])
        metadata.state_dict_metadata["rows"].chunks.reverse()

    copy = shutil.copytree(gloo_run / "dcp", tmp_path / "copy")
    edit_metadata(copy, grow)
    with pytest.raises(tensorhaul.Error, match=r"'rows'.*overlap"):
        tensorhaul.open(copy)
    with pytest.raises(tensorhaul.Error, match=r"'own'.*different values"):
        tensorhaul.load(gloo_run / "conflict")


def test_what_ranks_disagree_on_is_not_guessed(gloo_run, tmp_path):
    checkpoint = tensorhaul.open(gloo_run / "unsound")
    assert_same(checkpoint["ok"][...], torch.ones(2))
    assert_same(checkpoint["bn.running_mean"][...], torch.zeros(3))
    for name, words in ("partial", "Partial"), ("own", "different values"):
        with pytest.raises(tensorhaul.Error, match=words):
            checkpoint[name][...]
    shutil.copy(gloo_run / "ranks/model_world_size_4_rank_0.pt", tmp_path / "alone.pt")
    with pytest.raises(tensorhaul.Error, match="one rank's part"):
        tensorhaul.load(tmp_path / "alone.pt")


def test_metadata_is_data(tmp_path):
    folder = dcp_save({"w": torch.ones(2)}, tmp_path / "dcp")
    edit_metadata(folder, lambda m: setattr(m, "mcore_data", {"w": argparse.ArgumentError}))
    assert_same(tensorhaul.load(folder), {"w": torch.ones(2)})
    edit_metadata(
        folder, lambda m: setattr(m.state_dict_metadata["w"].properties, "dtype", torch.int32)
    )
    with pytest.raises(tensorhaul.Error, match="metadata says int32"):
        tensorhaul.load(folder)
    edit_metadata(folder, lambda m: setattr(*m.storage_data.values(), "relative_path", "../x"))
    with pytest.raises(tensorhaul.Error, match="not inside its folder"):
        tensorhaul.open(folder)


def test_one_flipped_bit_fails_load_and_verify(tmp_path):
    tree = {"a": torch.arange(99.0), "b": torch.arange(77)}
    folder = dcp_save(tree, tmp_path / "dcp")
    for tensor in tree.values():
        flip_bit(folder / "__0_0.distcp", tensor)
    with pytest.raises(tensorhaul.Error, match="checksum"):
        tensorhaul.load(folder)
    assert len(report("verify", folder, status=1)["problems"]) == 2


def test_a_damaged_chunk_header_names_its_file_and_tensor(tmp_path):
    folder = dcp_save({"only": torch.arange(99.0)}, tmp_path / "dcp")
    file = folder / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(b"FloatStorage", b"FloatStorag_"))
    with pytest.raises(tensorhaul.CorruptError, match=r"__0_0\.distcp.*tensor 'only'"):
        tensorhaul.load(folder)


def test_saving_over_a_folder_leaves_none_of_its_data_files(gloo_run, tmp_path):
    folder = shutil.copytree(gloo_run / "dcp-rank-local", tmp_path / "copy")
    (folder / "notes.txt").write_text("mine")
    tree = tensorhaul.load(folder)
    tensorhaul.save(tree, folder, format="dcp")
    assert {file.name for file in folder.iterdir()} == {".metadata", "__0_0.distcp", "notes.txt"}
    assert_same(dcp_load(folder), tree)


def test_drop_in_conversions(tmp_path):
    tensorhaul.dcp.dcp_to_torch_save(dcp_save(nested(), tmp_path / "dcp"), tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=False), nested())
    tensorhaul.dcp.torch_save_to_dcp(tmp_path / "out.pt", tmp_path / "dcp")
    assert_same(dcp_load(tmp_path / "dcp"), nested())


def test_drop_in_reader(tmp_path):
    folder = dcp_save(nested(), tmp_path / "dcp")
    target = {
        "model": {"a.b": torch.zeros(6, 4), "z": torch.zeros(3, dtype=torch.complex64)},
        "image": torch.zeros(2, 3, 4, 5),
        "groups": [{"lr": None, "betas": None}, torch.zeros(1)],
        "pair": None,
        "args": None,
    }
    dcp.load(target, storage_reader=tensorhaul.dcp.FileSystemReader(folder), no_dist=True)
    assert_same(target, nested())
    ours = tensorhaul.dcp.FileSystemReader(folder).read_metadata()
    theirs = dcp.FileSystemReader(folder).read_metadata()
    assert ours.state_dict_metadata == theirs.state_dict_metadata
    assert ours.planner_data == theirs.planner_data


@pytest.mark.parametrize("pattern", ["rank{}.pt", "step_100-{:02}.pth", "model_rank_{}_of_4.bin"])
def test_per_rank_files_of_any_name(gloo_run, tmp_path, pattern):
    expected = tensorhaul.load(gloo_run / "verl")
    for rank in range(4):
        for stem, name in ("model", pattern), ("optim", f"optim_{pattern}"):
            shutil.copy(
                gloo_run / f"verl/{stem}_world_size_4_rank_{rank}.pt", tmp_path / name.format(rank)
            )
    assert_same(tensorhaul.load(tmp_path), expected)
    assert_same(tensorhaul.load(tmp_path / pattern.format(2)), expected)
    (tmp_path / pattern.format(3)).unlink()
    with pytest.raises(tensorhaul.CorruptError, match="is a rank's part missing"):
        tensorhaul.open(tmp_path)
    (tmp_path / pattern.format(1)).unlink()
    with pytest.raises(tensorhaul.NotFoundError, match="the file of rank 1 is missing"):
        tensorhaul.open(tmp_path)


def test_the_number_of_an_epoch_is_not_taken_for_a_rank(gloo_run, tmp_path):
    for rank in range(4):
        for epoch in range(2):
            source = gloo_run / f"verl/model_world_size_4_rank_{rank}.pt"
            shutil.copy(source, tmp_path / f"shard{rank}_epoch{epoch}.pt")
    assert_same(tensorhaul.load(tmp_path / "shard2_epoch1.pt"), tensorhaul.load(gloo_run / "verl"))
    with pytest.raises(
        tensorhaul.AmbiguousError, match=r"'shard0_epoch0\.pt', 'shard0_epoch1\.pt'$"
    ):
        tensorhaul.open(tmp_path)
