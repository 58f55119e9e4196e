"""An output with a config is checked against the model that it claims to be."""

import json
import re
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorhaul
from support import HUB_MODEL, ROOT, assert_same_tensors, cli, read_folder, write_folder
from support.models import ARCHITECTURES, SIZES, assert_loads_as, tiny
from support.quantized import block_fp8


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def said(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **options)
    return "\n".join(str(warning.message) for warning in caught)


def export(state, base="base", **options):
    """Converts a state dict to the folder "out", and returns the warnings."""
    torch.save(state, "step.pt")
    shutil.rmtree("out", ignore_errors=True)
    return said(tensorhaul.convert, "step.pt", "out", config_from=base, **options)


def save_bases(model):
    """Two folders to take a config from: one has weights."""
    model.save_pretrained("base")
    model.config.save_pretrained("bare")


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


BASES = pytest.mark.parametrize("base", ["base", "bare"])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_usual_exports_load_and_give_no_warning(architecture):
    save_bases(tiny(architecture))
    model = tiny(architecture)
    for base in ("base", "bare"):
        assert export(model.state_dict(), base) == ""
        assert_loads_as("out", model)
        assert export(model.state_dict(), base, exclude="*.1.*") == ""
        assert export(model.state_dict(), base, include="*.1.*") == ""
        without_layer = {k: v for k, v in model.state_dict().items() if ".1." not in k}
        assert "lacks" in export(without_layer, base)
    assert said(tensorhaul.convert, "base", "copy", dtype="bf16") == ""
    assert said(tensorhaul.convert, "base", "again", config_from="base") == ""


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "Qwen3MoeForCausalLM"])
def test_experts_may_be_stored_either_way(architecture):
    model = tiny(architecture)
    model.save_pretrained("base")
    assert export(model.state_dict(), experts="split") == ""
    assert said(tensorhaul.convert, "base", "fused", experts="fused", config_from="base") == ""
    key = "intermediate_size" if architecture == "MixtralForCausalLM" else "moe_intermediate_size"
    for size in (8, 32):
        assert "experts" in export(tiny(architecture, **{key: size}).state_dict())


def test_transformers_keeps_the_names_that_count_as_fixed():
    from transformers.core_model_loading import revert_weight_conversion

    table = (ROOT / "src/model/architecture.cc").read_text()
    table = table[table.index("kNamedLikeLlama") : table.index("kHeadInSubModel")]
    types = set(re.findall(r'"([\w-]+)"', table))
    assert len(types) > 30
    for model_type in types:
        config = transformers.AutoConfig.for_model(model_type)
        config.num_hidden_layers = 4
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config)
        state = {k: v for k, v in model.state_dict().items() if "experts" not in k}
        renamed = state.keys() - revert_weight_conversion(model, state).keys()
        assert all(name.endswith("mlp.gate.weight") for name in renamed), model_type


@BASES
def test_wrappers_come_off(base):
    model = tiny(tie_word_embeddings=True)
    save_bases(model)
    wrapped = tiny(tie_word_embeddings=True)
    wrapped.load_state_dict(model.state_dict())
    layers = wrapped.model.layers
    layers[0] = torch.compile(layers[0])
    layers[1] = checkpoint_wrapper(layers[1])
    wrapped = torch.nn.DataParallel(torch.compile(wrapped))
    state = dict(wrapped.named_parameters(remove_duplicate=False))
    words = export({"net": state}, base, rename="net.*=*")
    assert words.endswith("added: 'module.', '_orig_mod.', '_checkpoint_wrapped_module.'")
    assert "\n" not in words
    assert_loads_as("out", model)
    assert "lm_head.weight" not in load_file("out/model.safetensors")


@BASES
def test_a_wrapped_model_beside_other_tensors(base):
    """DeepSpeed saves a model so."""
    model = tiny()
    save_bases(model)
    assert "'module.'" in export(
        {"module": model.state_dict(), "frozen": {"a": torch.ones(1)}}, base
    )
    assert_loads_as("out", model)


def test_shard_unwraps_and_checks_too(tmp_path):
    model = tiny()
    tiny(num_hidden_layers=3).config.save_pretrained("bare")
    torch.save(prefixed("module.", model), "step.pt")
    (tmp_path / "plan.json").write_text('{"lm_head.weight": "Shard(0)"}')
    plan = ["--mesh", "tp=2", "--plan", "plan.json"]
    words = cli("shard", "step.pt", "out", *plan, "--config-from", "bare").stderr
    assert "'module.'" in words
    assert "lacks 1 of those layers, from number 2" in words
    assert_same_tensors(tensorhaul.load("out"), model.state_dict())


def test_names_stay_where_no_model_is_claimed(tmp_path):
    state = prefixed("module.", tiny())
    write_folder(tmp_path / "own", state, config={"learning_rate": 0.1})
    write_folder(tmp_path / "hf", state, config={"model_type": "x"})
    for source, output, options in [
        ("own", "a", {}),
        ("hf", "b.safetensors", {}),
        ("hf", "c", {"to": "dcp"}),
    ]:
        assert said(tensorhaul.convert, source, output, **options) == ""
        assert sorted(tensorhaul.open(output)) == sorted(state)


def test_a_child_called_module_stays(tmp_path):
    state = {"module.weight": torch.randn(2, 3), "module.bias": torch.randn(2)}
    write_folder(tmp_path / "base", state, config={"model_type": "x"})
    assert export(state) == ""
    assert_same_tensors(read_folder(tmp_path / "out"), state)
    (tmp_path / "base/model.safetensors").unlink()
    assert export(state | {"head.weight": torch.ones(1)}) == ""
    clashing = {"a.weight": torch.ones(1), "_orig_mod.a.weight": torch.zeros(1)}
    export(clashing)
    assert_same_tensors(read_folder(tmp_path / "out"), clashing)


def test_scales_follow_an_unwrapped_weight(tmp_path):
    case = block_fp8((9, 14), (4, 3), name="module.m.weight")
    source = case.write(tmp_path / "in")
    write_folder(tmp_path / "base", {"m.weight": case.values}, config={"model_type": "x"})
    assert "\n" not in said(tensorhaul.convert, source, "out", config_from="base")
    assert_same_tensors(tensorhaul.load("out"), {"m.weight": case.values.bfloat16()})


def test_the_config_that_the_destination_holds_counts():
    model = tiny()
    tiny().save_pretrained("out")
    assert said(tensorhaul.save, model, "out") == ""
    assert "'_orig_mod.'" in said(tensorhaul.save, prefixed("_orig_mod.", model), "out")
    assert "vocab_size is 50" in said(tensorhaul.save, tiny(vocab_size=51), "out")
    torch.save(prefixed("module.", model), "step.pt")
    assert "'module.'" in said(tensorhaul.convert, "step.pt", "out", force=True)
    assert_loads_as("out", model)


@pytest.mark.parametrize(
    ("changes", "against_weights", "against_config"),
    [
        ({"num_hidden_layers": 1}, "lacks 9 of the 21 .*layers.1", "lacks 1 of those layers"),
        ({"num_hidden_layers": 3}, "do not: 'model.layers.2", "has 3 layers"),
        (
            {"vocab_size": 58},
            r"shape \[58, 16\], but \[50, 16\].* 1 more differs",
            "vocab_size is 50",
        ),
        ({"hidden_size": 32}, "more differ too", r"hidden_size is 16, .* \[50, 32\]"),
        ({"attention_bias": True}, "do not: .*k_proj.bias", "^$"),
    ],
)
def test_another_model_is_reported(changes, against_weights, against_config):
    save_bases(tiny())
    state = tiny(**changes).state_dict()
    assert re.search(against_weights, export(state))
    assert re.search(against_config, export(state, "bare"))


@BASES
@pytest.mark.parametrize("layers", [1, 3])
def test_a_vision_tower_does_not_stand_in_for_the_text_layers(base, layers):
    architecture = "LlavaForConditionalGeneration"
    save_bases(tiny(architecture))
    other = tiny(architecture, text_config=SIZES | {"num_hidden_layers": layers})
    assert "layers" in export(other.state_dict(), base)


@BASES
def test_names_that_transformers_would_not_find(base):
    model = tiny()
    save_bases(model)
    state = model.state_dict()
    assert "--select 'state_dict'" in export({"state_dict": state}, base)
    assert "--select 'model'" in export({"model": state}, base)
    assert "'net." in export({"net": state}, base)
    assert "tok_embeddings" in export(state, base, rename="model.embed_tokens.*=tok_embeddings.*")
    assert "embed_tokens" in export(state, base, rename="model.embed_tokens.*=table.*")
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}}
    assert "optimizer's state" in export(state | {"optim": optimizer}, base)
    del state["lm_head.weight"]
    assert "head" in export(state, base)


def test_a_filter_excuses_only_what_it_drops():
    save_bases(tiny(num_hidden_layers=3))
    state = tiny().state_dict() | {"extra.weight": torch.ones(1)}
    for base in ("base", "bare"):
        words = export(state, base, exclude="extra.*")
        assert "lacks" in words
        assert "extra" not in words


def test_weights_that_were_not_downloaded_are_no_reference(tmp_path):
    model = tiny()
    model.save_pretrained("base")
    (tmp_path / "base/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert export(model.state_dict()) == ""
    assert "layers" in export(tiny(num_hidden_layers=1).state_dict())


def test_layers_that_predict_further_tokens_are_not_missed(tmp_path):
    model = tiny(num_nextn_predict_layers=1)
    stored = tiny(num_hidden_layers=3).state_dict() | {"mtp.fc.weight": torch.ones(2, 3)}
    write_folder(tmp_path / "base", stored, config=model.config.to_dict())
    assert export(model.state_dict()) == ""
    assert said(tensorhaul.convert, "base", "copy") == ""


@BASES
def test_an_adapter_that_is_not_merged(base):
    model = tiny()
    save_bases(model)
    state = prefixed("base_model.model.", model)
    state = {name.replace("q_proj.", "q_proj.base_layer."): t for name, t in state.items()}
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    state[f"{layer}.lora_A.default.weight"] = torch.randn(4, 16)
    state[f"{layer}.lora_B.default.weight"] = torch.randn(16, 4)
    assert re.search("adapter that is not merged.*lora_A", export(state, base))
    assert "may not be" not in export(state, base, exclude="*.lora_*")
    assert_loads_as("out", model)


def test_adapters_that_belong_to_the_model_stay(tmp_path):
    state = {"m.base_layer.weight": torch.randn(6, 8), "m.lora_A.speech.weight": torch.randn(4, 8)}
    config = {"model_type": "phi4mm", "auto_map": {"AutoModel": "modeling.Model"}}
    write_folder(tmp_path / "base", state, config=config)
    assert said(tensorhaul.convert, "base", "copy") == ""
    assert export(state) == ""
    for folder in ("copy", "out"):
        assert_same_tensors(read_folder(tmp_path / folder), state)


def test_an_adapters_own_folder_is_copied_as_it_is(tmp_path):
    adapter = {"base_model.model.m.lora_A.weight": torch.randn(4, 16)}
    write_folder(tmp_path / "in", adapter, config={"model_type": "llama"}, stem="adapter_model")
    assert said(tensorhaul.convert, "in", "out") == ""
    assert_same_tensors(read_folder(tmp_path / "out", "adapter_model"), adapter)


def test_placeholders():
    save_bases(tiny())
    state = {k: v if v.ndim == 1 else torch.empty(0) for k, v in tiny().state_dict().items()}
    for words in (export(state), said(tensorhaul.convert, "step.pt", "one.safetensors")):
        assert re.fullmatch(".*empty.*ZeRO-3.*'lm_head.weight'.*", words)


def test_an_output_without_tensors(tmp_path):
    torch.save({"last_epoch": 5}, "values.pt")
    tensorhaul.save({}, "none.safetensors")
    for source, output in [
        ("values.pt", "out"),
        ("values.pt", "o.safetensors"),
        ("none.safetensors", "o.pt"),
    ]:
        assert "holds no tensors" in cli("convert", source, output, status=2).stderr
        assert not (tmp_path / output).exists()
    assert "no tensors" in said(tensorhaul.convert, "values.pt", "again.pt")
    assert torch.load("again.pt") == {"last_epoch": 5}
    model = tiny()
    model.save_pretrained("model")
    with pytest.raises(tensorhaul.InvalidArgumentError, match="no tensors"):
        tensorhaul.save({}, "model")
    assert_loads_as("model", model)


def test_the_index_keeps_its_metadata(tmp_path):
    source = write_folder(tmp_path / "in", {"a": torch.ones(3)}, {"b": torch.ones(2)})
    index = json.loads((source / "model.safetensors.index.json").read_text())
    index["metadata"] = {"total_size": 20, "tp_size": 4, "notes": {"by": ["x"]}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    tensorhaul.convert(source, "out", dtype="f16")
    written = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert written["metadata"] == index["metadata"] | {"total_size": 10, "total_parameters": 5}
    assert "left out: 'tp_size', 'notes'" in said(tensorhaul.convert, source, "one.pt")


@BASES
@pytest.mark.parametrize("top", [True, False, None])
@pytest.mark.parametrize(
    "architecture", ["LlavaForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"]
)
def test_a_head_goes_only_if_transformers_ties_it(architecture, top, base, tmp_path):
    """LLaVA heeds the text's config, and Qwen3-VL only its own."""
    config = tiny(architecture).config.to_dict()
    config["text_config"]["tie_word_embeddings"] = True
    config["tie_word_embeddings"] = top
    if top is None:
        del config["tie_word_embeddings"]
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class.from_dict(json.loads(json.dumps(config))))
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    save_bases(model)
    (tmp_path / base / "config.json").write_text(json.dumps(config))
    model.lm_head.weight.data.copy_(model.get_input_embeddings().weight)
    assert export(model.state_dict(), base) == ""
    assert_loads_as("out", model)
    dropped = "lm_head.weight" not in load_file("out/model.safetensors")
    assert dropped == (top is True or (top is None and tied and base == "base"))


def test_a_head_that_t5_trained_apart_keeps_its_scaling():
    model = tiny("T5ForConditionalGeneration")
    model.save_pretrained("base")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(50, 16))
    assert "values differ" in export(model.state_dict())
    tokens = {"input_ids": torch.arange(9)[None], "decoder_input_ids": torch.arange(5)[None]}
    assert torch.equal(assert_loads_as("out", model)(**tokens).logits, model(**tokens).logits)


def download(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "google/vit-base-patch16-224",
        "facebook/wav2vec2-base-960h",
        "openai/whisper-tiny",
        HUB_MODEL,
    ],
)
def test_hub_models_give_no_warning(name, tmp_path):
    snapshot = download(name)
    (tmp_path / "base").mkdir()
    for file in ("config.json", "model.safetensors"):
        (tmp_path / "base" / file).symlink_to(f"{snapshot}/{file}")
    (tmp_path / "bare").mkdir()
    shutil.copy("base/config.json", "bare")
    assert said(tensorhaul.convert, "base", "out", dtype="bf16") == ""
    architecture = transformers.AutoConfig.from_pretrained("base").architectures[0]
    model = getattr(transformers, architecture).from_pretrained("base")
    for base in ("base", "bare"):
        assert export(model.state_dict(), base) == ""
        assert_loads_as("out", model)


@pytest.mark.full
def test_a_wrapped_run_of_a_real_model_keeps_its_logits():
    base = download(HUB_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    text = "The river rises in the hills to the north of the town."
    tokens = transformers.AutoTokenizer.from_pretrained(base)(text, return_tensors="pt").input_ids
    before = model(tokens, labels=tokens)
    before.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    wrapped = torch.nn.DataParallel(torch.compile(model))
    dcp.save({"model": wrapped.state_dict(), "step": 1}, checkpoint_id="run", no_dist=True)
    words = cli("convert", "run", "out", "--select", "model", "--config-from", base).stderr
    assert words.count("\n") == 1
    assert "'module.', '_orig_mod.'" in words
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert not torch.equal(loaded(tokens).logits, before.logits)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda name, t: t.chunk(2, int("down" in name))[0] if ".mlp." in name else t, "sizes"),
        (lambda name, t: t.flatten() if "_proj" in name else t, "sizes"),
        (lambda name, t: None if "layers.1." in name and t.ndim > 1 else t, "layer 1 has no"),
    ],
    ids=["a rank's part", "flat", "only norms"],
)
def test_a_config_alone_shows_layers_that_are_not_whole(change, words, tmp_path):
    model = tiny()
    model.config.save_pretrained(tmp_path / "base")
    state = {name: change(name, tensor) for name, tensor in model.state_dict().items()}
    torch.save({name: t for name, t in state.items() if t is not None}, tmp_path / "a.pt")
    with pytest.warns(UserWarning, match=words):
        tensorhaul.convert(tmp_path / "a.pt", tmp_path / "out", config_from=tmp_path / "base")
