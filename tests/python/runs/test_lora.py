"""Merged adapters, against peft's merged weights and the logits of the model that it trained."""

import copy
import json
import re
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import tensorhaul
from support import (
    HUB_MODEL,
    assert_same_bits,
    assert_same_tensors,
    cli,
    peak_memory,
    read_folder,
    write_folder,
)
from support.models import tiny
from support.quantized import CASES as QUANTIZED

TOKENS = torch.arange(2, 22)[None]
LLAMA, TIED = ("LlamaForCausalLM", {}), ("LlamaForCausalLM", {"tie_word_embeddings": True})
GPT2 = "GPT2LMHeadModel", {}
LINEAR = ["q_proj", "v_proj", "down_proj"]
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "linear": (LLAMA, {"target_modules": "all-linear"}),
    "patterns": (
        LLAMA,
        {
            "rank_pattern": {
                r"layers\.[01]\.self_attn\.v_proj": 2,
                "^model.layers.0.mlp.down_proj": 5,
                "proj": 7,
            },
            "alpha_pattern": {"1.self_attn.q_proj": 0.5, "q_proj": 11},
        },
    ),
    "rslora": (LLAMA, {"use_rslora": True}),
    "dora": (LLAMA, {"use_dora": True, "target_modules": [*LINEAR, "embed_tokens"]}),
    "embedding and head": (LLAMA, {"target_modules": ["embed_tokens", "lm_head"]}),
    "copies": (LLAMA, {"modules_to_save": ["lm_head", "norm"]}),
    "biases": (
        ("LlamaForCausalLM", {"attention_bias": True}),
        {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]},
    ),
    "tokens": (LLAMA, {"trainable_token_indices": [49, 3, 7, 0]}),
    "tokens by layer": (
        LLAMA,
        {"trainable_token_indices": {"embed_tokens": [5, 4], "lm_head": [9]}},
    ),
    "conv1d": (
        GPT2,
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True},
    ),
    "square conv1d": (GPT2, {"target_modules": ["attn.c_proj"], "fan_in_fan_out": True}),
    "renamed head": (
        ("GPTNeoXForCausalLM", {}),
        {"target_modules": ["dense"], "modules_to_save": ["lm_head"]},
    ),
    "tied": (TIED, {}),
    "tied tokens": (TIED, {"trainable_token_indices": [8, 3]}),
    "tied, both adapted": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "qwen3 experts": (
        ("Qwen3MoeForCausalLM", {}),
        EXPERTS | {"rank_pattern": {"experts.down_proj": 2}},
    ),
    "square experts": (
        ("Qwen3MoeForCausalLM", {"moe_intermediate_size": 8}),
        EXPERTS | {"target_parameters": ["gate_up_proj"]},
    ),
    "mixtral": (
        ("MixtralForCausalLM", {}),
        EXPERTS | {"target_parameters": ["gate.weight", "down_proj"]},
    ),
    "transposed experts": (("GptOssForCausalLM", {"intermediate_size": 16}), EXPERTS),
    "moved language model": (("LlavaForConditionalGeneration", {}), {}),
}
UNTYING = {
    "head": (TIED, {"target_modules": ["lm_head"]}),
    "embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "copy of the head": (TIED, {"modules_to_save": ["lm_head"]}),
    "copy of the embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "conv1d and head": (GPT2, {"target_modules": ["attn.c_proj", "lm_head"]}),
}


def trained(folder, case, dtype=torch.float32, grow=0):
    """Saves `base` and `adapter`, and returns peft's model."""
    (architecture, changes), settings = case
    model = tiny(architecture, **changes).to(dtype)
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.3)
    model.save_pretrained(folder / "base")
    if grow:
        model.resize_token_embeddings(50 + grow)
    config = peft.LoraConfig(
        **({"r": 3, "lora_alpha": 5, "target_modules": LINEAR} | copy.deepcopy(settings))
    )
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder / "adapter", save_embedding_layers=bool(grow) or "auto")
    return model


def merge(folder, *options, source="base", adapter="adapter", status=0):
    command = "convert", folder / source, folder / "out", "--merge-lora", folder / adapter
    return cli(*command, "--force", *options, status=status).stderr


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits, atol=1e-4, rtol=1e-4)


def assert_is_model(folder, expected):
    kind = type(expected.get_base_model())
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_same_logits(model, expected)
    return model


@pytest.mark.parametrize("name", CASES)
def test_the_merged_model_is_the_trained_one(name, tmp_path):
    expected = trained(tmp_path, CASES[name])
    assert merge(tmp_path) == ""
    model = assert_is_model(tmp_path / "out", expected)
    assert sorted(read_folder(tmp_path / "out")) == sorted(tensorhaul.open(tmp_path / "base"))
    cli("diff", tmp_path / "base", tmp_path / "out", "--merge-lora", tmp_path / "adapter")
    cli("diff", tmp_path / "base", tmp_path / "out", status=1)
    filled = type(model)(model.config).eval()
    tensorhaul.load_into(filled, tmp_path / "base", merge_lora=tmp_path / "adapter")
    assert_same_tensors(filled.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", UNTYING)
def test_an_adapter_on_one_side_of_a_tie_unties_it(name, tmp_path):
    expected = trained(tmp_path, UNTYING[name])
    config = json.loads((tmp_path / "base/config.json").read_text())
    for stated in {"tie_word_embeddings": True}, {}:
        config.pop("tie_word_embeddings", None)
        (tmp_path / "base/config.json").write_text(json.dumps(config | stated))
        assert "tie_word_embeddings is now false" in merge(tmp_path)
        assert not assert_is_model(tmp_path / "out", expected).config.tie_word_embeddings
    (architecture, _), _ = UNTYING[name]
    merged = tensorhaul.open(tmp_path / "base", merge_lora=tmp_path / "adapter")
    with pytest.warns(UserWarning, match="their saved values differ"):
        tensorhaul.load_into(tiny(architecture, tie_word_embeddings=True), merged)
    tensorhaul.load_into(model := tiny(architecture, tie_word_embeddings=False), merged)
    assert_same_logits(model, expected)


@pytest.mark.parametrize("name", [*CASES, *UNTYING])
def test_a_run_that_holds_base_and_adapter(name, tmp_path):
    expected = trained(tmp_path, (CASES | UNTYING)[name])
    moments = {key: {"exp_avg": t} for key, t in expected.named_parameters() if t.requires_grad}
    torch.save(
        {"model": expected.state_dict(), "optimizer": {"state": moments}}, tmp_path / "run.pt"
    )
    for adapter in "adapter", "adapter/adapter_config.json":
        options = "--select", "model", "--config-from", tmp_path / "base"
        printed = merge(tmp_path, *options, source="run.pt", adapter=adapter)
        assert "is now false" in printed if name in UNTYING else printed == ""
        assert_is_model(tmp_path / "out", expected)


def test_a_run_and_a_folder_with_different_adapters(tmp_path):
    torch.save(trained(tmp_path, CASES["linear"]).state_dict(), tmp_path / "run.pt")
    trained(tmp_path, CASES["linear"])
    assert "holds another adapter" in merge(tmp_path, source="run.pt", status=2)


@pytest.mark.parametrize(
    "name", ["linear", "patterns", "rslora", "dora", "embedding and head", "qwen3 experts"]
)
def test_bfloat16_is_within_one_rounding_of_peft(name, tmp_path):
    expected = trained(tmp_path, CASES[name], torch.bfloat16)
    before = {
        k: t.clone()
        for k, t in type(expected.get_base_model())
        .from_pretrained(tmp_path / "base")
        .state_dict()
        .items()
    }
    theirs = expected.merge_and_unload().state_dict()
    merge(tmp_path)
    ours = type(expected.get_base_model()).from_pretrained(tmp_path / "out").state_dict()
    for key, tensor in theirs.items():
        # peft rounds some deltas before it adds them.
        size = torch.maximum(tensor.abs(), (tensor - before[key]).abs()).float()
        assert ours[key].dtype == torch.bfloat16
        assert ((ours[key].float() - tensor.float()).abs() <= size * 2**-7).all(), key
        if "self_attn" in key:
            assert (ours[key] == tensor).float().mean() > 0.99


@pytest.mark.parametrize("base", [LLAMA, TIED])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [51, 50]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_vocabulary_that_has_grown(base, settings, tmp_path):
    expected = trained(tmp_path, (base, settings), grow=3)
    assert "53 rows where the base's has 50" in merge(tmp_path)
    assert assert_is_model(tmp_path / "out", expected).config.vocab_size == 53
    # The order of the keys must not matter.
    saved = load_file(tmp_path / "adapter/adapter_model.safetensors")
    torch.save(dict(reversed(saved.items())), tmp_path / "adapter/reversed.bin")
    assert "not merged" not in merge(tmp_path, adapter="adapter/reversed.bin")
    assert_is_model(tmp_path / "out", expected)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (
            "WhisperForConditionalGeneration",
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        ),
        (
            "WhisperForConditionalGeneration",
            {"target_modules": ["q_proj"], "modules_to_save": ["proj_out"]},
        ),
        ("T5ForConditionalGeneration", {"target_modules": ["q"], "modules_to_save": ["shared"]}),
        ("BertForMaskedLM", {"target_modules": ["query"], "modules_to_save": ["word_embeddings"]}),
        ("BertForMaskedLM", {"target_modules": ["word_embeddings"]}),
    ],
)
def test_a_tie_that_cannot_be_undone(architecture, settings, tmp_path):
    trained(tmp_path, ((architecture, {}), settings))
    assert "cannot be untied" in merge(tmp_path, status=2)


def test_a_tie_is_found_whatever_the_base_was_saved_as(tmp_path):
    expected = trained(tmp_path, UNTYING["embedding"])
    state = load_file(tmp_path / "base/model.safetensors")
    torch.save({"state_dict": state}, tmp_path / "run.pt")
    options = "--select", "state_dict", "--config-from", tmp_path / "base"
    assert "is now false" in merge(tmp_path, *options, source="run.pt")
    assert_is_model(tmp_path / "out", expected)
    transformers.LlamaModel.from_pretrained(tmp_path / "base").save_pretrained(
        tmp_path / "headless"
    )
    assert "is now false" in merge(tmp_path, source="headless")
    assert_is_model(tmp_path / "out", expected)


def test_the_selected_subtree_gets_the_adapter(tmp_path):
    expected = trained(tmp_path, CASES["linear"])
    state = load_file(tmp_path / "base/model.safetensors")
    torch.save({"model": state, "ema": state}, tmp_path / "run.pt")
    assert (
        merge(tmp_path, "--select", "ema", "--config-from", tmp_path / "base", source="run.pt")
        == ""
    )
    assert_is_model(tmp_path / "out", expected)
    tensorhaul.load_into(
        model := tiny(), tmp_path / "run.pt", select="ema", merge_lora=tmp_path / "adapter"
    )
    assert_same_logits(model, expected)
    assert "choose one with --select" in merge(tmp_path, source="run.pt", status=2)


def test_the_output_keeps_no_adapters_config(tmp_path):
    expected = trained(tmp_path, CASES["linear"])
    for folder in "base", "out":
        shutil.copytree(tmp_path / "adapter", tmp_path / folder, dirs_exist_ok=True)
    assert merge(tmp_path, adapter="base") == ""
    assert not list((tmp_path / "out").glob("adapter*"))
    assert_is_model(tmp_path / "out", expected)


def test_a_run_that_saved_only_the_adapter(tmp_path):
    expected = trained(tmp_path, CASES["linear"])
    state = {key: t.detach() for key, t in expected.named_parameters() if t.requires_grad}
    dcp.save(state, checkpoint_id=tmp_path / "run", no_dist=True)
    shutil.copy(tmp_path / "adapter/adapter_config.json", tmp_path / "run")
    assert merge(tmp_path, adapter="run") == ""
    assert_is_model(tmp_path / "out", expected)


def test_fused_experts_in_the_base(tmp_path):
    expected = trained(tmp_path, CASES["qwen3 experts"])
    tensorhaul.convert(tmp_path / "base", tmp_path / "fused", experts="fused")
    assert merge(tmp_path, source="fused") == ""
    assert_is_model(tmp_path / "out", expected)


def test_a_new_head(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    model = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    ).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert "it adds 'score.weight'" in merge(tmp_path)
    assert_same_logits(type(model.get_base_model()).from_pretrained(tmp_path / "out"), model)


def write_adapter(folder, shape, rank, more=None, **settings):
    """One module, `m`."""
    tensors = {
        "lora_A.weight": torch.randn(rank, shape[1]),
        "lora_B.weight": torch.randn(shape[0], rank),
    } | (more or {})
    write_folder(
        folder, {f"base_model.model.m.{key}": t for key, t in tensors.items()}, stem="adapter_model"
    )
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 1} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return tensors["lora_A.weight"], tensors["lora_B.weight"]


def product_in_order(a, b):
    total = torch.zeros(len(b), a.shape[1])
    for k in range(len(a)):
        total += b[:, k, None] * a[k]
    return total * (1 / len(a))


@pytest.mark.parametrize("dora", [None, "rows", "columns"])
def test_the_bits_depend_on_neither_threads_nor_slices(dora, tmp_path):
    weight = torch.randn(701, 1303).bfloat16()
    write_folder(
        tmp_path / "base", {"m.weight": weight.T.contiguous() if dora == "columns" else weight}
    )
    lengths = torch.rand(701) + 1
    more = {"lora_magnitude_vector": lengths} if dora else {}
    # With this rank a tile is narrower than a row.
    a, b = write_adapter(tmp_path / "adapter", weight.shape, 200, more, use_dora=bool(dora))
    expected = weight.float() + product_in_order(a, b)
    if dora:
        expected *= (lengths / expected.double().norm(dim=1).float())[:, None]
    expected = expected.T if dora == "columns" else expected

    def lazy(threads=1):
        return tensorhaul.open(tmp_path / "base", merge_lora=tmp_path / "adapter", threads=threads)[
            "m.weight"
        ]

    for threads in 1, 5:
        assert_same_bits(lazy(threads).read(torch.float32), expected)
        merge(tmp_path, "--threads", threads, "--max-memory", f"{4 * threads}MB")
        assert_same_bits(read_folder(tmp_path / "out")["m.weight"], expected.bfloat16())
    for index in (
        (slice(33, 600, 7), slice(650, 699)),
        (5,),
        (slice(None), slice(3, None, 301)),
        (700, 700),
    ):
        assert_same_bits(lazy()[index], expected[index].bfloat16())
    assert_same_bits(tensorhaul.views.transpose(lazy(), 0, 1).read(), expected.T.bfloat16())


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("name", ["fp8 many tiles", "deepseek fp4"])
def test_a_quantized_base_is_dequantized_and_then_merged(name, dtype, tmp_path):
    case = QUANTIZED[name]()
    case.write(tmp_path / "base")
    a, b = write_adapter(tmp_path / "adapter", case.values.shape, 4)
    file, module = tmp_path / "adapter/adapter_model.safetensors", case.name.removesuffix("weight")
    save_file(
        {key.replace(".m.", f".{module}"): t.clone() for key, t in load_file(file).items()}, file
    )
    tensorhaul.convert(
        tmp_path / "base",
        tmp_path / "out",
        merge_lora=tmp_path / "adapter",
        dequantize=dtype or False,
    )
    dtype = dtype or torch.bfloat16
    expected = case.values.to(dtype).float() + product_in_order(a, b)
    assert_same_tensors(read_folder(tmp_path / "out"), {case.name: expected.to(dtype)})
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


def test_memory_is_bounded(tmp_path):
    write_folder(tmp_path / "base", {"m.weight": torch.zeros(8192, 8192, dtype=torch.bfloat16)})
    write_adapter(tmp_path / "adapter", (8192, 8192), 16)
    options = "--merge-lora", tmp_path / "adapter", "--max-memory", "16MB"
    assert peak_memory("convert", tmp_path / "base", tmp_path / "out", *options) < 50e6


@pytest.mark.parametrize(
    ("more", "settings", "cause"),
    [
        ({}, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is 'pissa_niter_4'"),
        ({}, {"init_lora_weights": "loftq"}, "init_lora_weights is 'loftq'"),
        ({}, {"kasa_config": {"beta": 1}}, "KaSA"),
        ({}, {"alora_invocation_tokens": [1]}, "aLoRA"),
        ({}, {"layer_replication": [[0, 1]]}, "layer_replication"),
        ({}, {"peft_type": "ADALORA"}, "peft_type is 'ADALORA'"),
        ({}, {"r": 8}, "gives 'm' the rank 8, but its factors have 2"),
        ({}, {"lora_alpha": "16"}, "no number as its lora_alpha"),
        ({}, {"use_rslora": "true"}, "use_rslora must be true or false"),
        ({}, {"alpha_pattern": {"(": 1}}, "the expression '(' in alpha_pattern"),
        ({}, {"alpha_pattern": {r"m\Z": 1}}, "in alpha_pattern cannot be used"),
        ({}, {"use_dora": True}, "'m' has no magnitudes"),
        (
            {"lora_E": torch.ones(2)},
            {},
            "left over, since the base has none of their names: 'm.lora_E'",
        ),
        ({"lora_B.bias": torch.ones(4)}, {}, "no bias to add"),
        ({"lora_B.weight": torch.ones(5, 2)}, {}, "but the base's 'm.weight' has [4, 3]"),
        ({"lora_B.weight": torch.ones(4, 2, 1, 1)}, {}, "only matrices"),
        ({"n.lora_A.weight": torch.ones(2, 3)}, {}, "lacks lora_B of 'm.n'"),
        (
            {"n.lora_A.weight": torch.ones(2, 3), "n.lora_B.weight": torch.ones(4, 2)},
            {},
            "no weight for 'base_model.model.m.n.lora_A",
        ),
        ({"base_layer.weight": torch.ones(5, 3)}, {}, "but the base's has [4, 3]"),
        (
            {"token_adapter.trainable_tokens_delta": torch.ones(1, 3)},
            {"trainable_token_indices": [4]},
            "do not fit",
        ),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(more, settings, cause, tmp_path):
    write_folder(tmp_path / "base", {"m.weight": torch.ones(4, 3)})
    write_adapter(tmp_path / "adapter", (4, 3), 2, more, **settings)
    assert re.search(f"/adapter/adapter_.*{re.escape(cause)}", merge(tmp_path, status=2))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("key", "settings", "cause"),
    [
        ("lora_magnitude_vector", {"use_dora": True}, "DoRA's magnitudes"),
        ("lora_B.bias", {}, "a lora_B.bias"),
    ],
)
def test_experts_take_only_factors(key, settings, cause, tmp_path):
    write_folder(tmp_path / "base", {"m.down_proj": torch.ones(2, 4, 3)})
    write_adapter(tmp_path / "adapter", (4, 3), 2, {key: torch.ones(4)}, **settings)
    assert f"the experts of 'm' have {cause}, which" in merge(tmp_path, status=2)


def test_misuse(tmp_path):
    base, adapter = (
        write_folder(tmp_path / "base", {"m.weight": torch.ones(4, 3)}),
        tmp_path / "adapter",
    )
    write_adapter(adapter, (4, 3), 2)
    assert "has no adapter_config.json" in merge(tmp_path, adapter="base", status=2)
    assert "does not exist" in merge(tmp_path, adapter="nothing", status=2)
    assert "is empty" in cli("convert", base, tmp_path / "out", "--merge-lora", "", status=2).stderr
    with pytest.raises(tensorhaul.ExistsError, match="contains the source"):
        tensorhaul.convert(base, adapter, merge_lora=adapter, force=True)
    with pytest.raises(tensorhaul.InvalidArgumentError, match="dequantize cannot be false"):
        tensorhaul.open(base, merge_lora=adapter, dequantize=False)
    with pytest.raises(tensorhaul.InvalidArgumentError, match="dequantize cannot be false"):
        tensorhaul.load_into({}, base, merge_lora=adapter, dequantize=False)
    with pytest.raises(tensorhaul.UnsupportedError, match="merged already"):
        tensorhaul.convert(
            tensorhaul.open(base, merge_lora=adapter), tmp_path / "out", merge_lora=adapter
        )


@pytest.mark.parametrize("damaged", ["base.pt", "adapter/adapter_model.bin"])
def test_checksums_hold_through_a_merge(damaged, tmp_path):
    weight = torch.randn(40, 30)
    a, _ = write_adapter(tmp_path / "adapter", weight.shape, 2)
    torch.save({"m.weight": weight}, tmp_path / "base.pt")
    file = tmp_path / "adapter/adapter_model.safetensors"
    torch.save(
        {k: t.clone() for k, t in load_file(file).items()}, tmp_path / "adapter/adapter_model.bin"
    )
    file.unlink()
    assert merge(tmp_path, source="base.pt") == ""
    row = (weight if damaged == "base.pt" else a)[1].numpy().tobytes()
    (tmp_path / damaged).write_bytes(
        (tmp_path / damaged).read_bytes().replace(row, bytes(len(row)))
    )
    assert "checksum" in merge(tmp_path, source="base.pt", status=2)


@pytest.mark.full
def test_a_real_model_with_a_lora_that_was_trained(tmp_path):
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(HUB_MODEL, dtype=torch.float32)
    text = "Checkpoints move between files, ranks and buffers, and no bit changes on the way."
    tokens = transformers.AutoTokenizer.from_pretrained(HUB_MODEL)(
        text, return_tensors="pt"
    ).input_ids
    before = model(tokens, labels=tokens).loss.item()
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    for _ in range(4):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    options = "--merge-lora", tmp_path / "adapter", "--dtype", "f32"
    cli("convert", f"hf://{HUB_MODEL}", tmp_path / "out", *options)
    ours = auto.from_pretrained(tmp_path / "out")(tokens, labels=tokens)
    assert ours.loss < before - 1
    torch.testing.assert_close(ours.logits, model(tokens).logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        ours.logits, model.merge_and_unload()(tokens).logits, atol=1e-3, rtol=0
    )
