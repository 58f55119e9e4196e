"""Hugging Face folders that all ranks write. Each `on_` function runs on every rank."""

import copy
import json
import os
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from rank_support import run_ranks
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import tensorhaul
from support import HUB_MODEL, assert_same_bits, assert_same_tensors, read_folder
from support.architectures import logits, saved, tiny_llama

ARCHITECTURES = [
    "LlavaForConditionalGeneration",
    "MixtralForCausalLM",
    "Kimi_K25Model",
    "InklingModel",
    "Ernie4_5_VLMoeModel",
]


def assert_like_save_pretrained(ours, theirs):
    assert_same_tensors(read_folder(ours), load_file(theirs / "model.safetensors"))
    for path in theirs.glob("*.json"):
        assert json.loads((ours / path.name).read_text()) == json.loads(path.read_text())


def on_exporting_architectures(folder):
    warnings.filterwarnings("error", module=__name__)
    for name in ARCHITECTURES:
        config, state = torch.load(folder / f"{name}.pt", weights_only=False)
        for shares_files, cut in ("1", 0), ("1", -1), ("0", 0):
            os.environ["TENSORHAUL_SHARED_FILES"] = shares_files
            model = getattr(transformers, name)(copy.deepcopy(config))
            model.load_state_dict(state)

            def placement(parameter, cut=cut):
                is_even = parameter.ndim and parameter.shape[cut] % 2 == 0
                return Shard(cut % parameter.ndim) if is_even else None

            for module in reversed(list(model.modules())):
                if isinstance(module, transformers.PreTrainedModel):
                    fully_shard(module, shard_placement_fn=placement)
            tensorhaul.save(model, folder / "ours", max_shard_size="300KB")
            assert_like_save_pretrained(folder / "ours", folder / name)


def test_sharded_models_are_written_as_by_save_pretrained(tmp_path):
    for name in ARCHITECTURES:
        model, config = saved(getattr(transformers, name), tmp_path / name)
        torch.save((config, model.state_dict()), tmp_path / f"{name}.pt")
    run_ranks(2, on_exporting_architectures, tmp_path)


def on_exporting_wrapped_models(folder):
    warnings.filterwarnings("error", module=__name__)
    plain = tiny_llama(tie_word_embeddings=True)
    model = copy.deepcopy(plain)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    ddp = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
    tensorhaul.save(ddp, folder / "ddp", group=dist.group.WORLD)
    assert "lm_head.weight" not in read_folder(folder / "ddp")
    assert_same_bits(
        logits(transformers.LlamaForCausalLM.from_pretrained(folder / "ddp")), logits(plain)
    )

    lora = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(plain), lora).eval()
    expected = logits(adapted)
    tensorhaul.save(fully_shard(adapted), folder / "lora")
    assert_same_bits(logits(peft.PeftModel.from_pretrained(plain, folder / "lora")), expected)


def test_wrappers_ties_and_adapters(tmp_path):
    run_ranks(2, on_exporting_wrapped_models, tmp_path)


def test_a_models_own_config_wins_and_tensors_get_the_bases(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.json").write_text("{}")
    model = tiny_llama(rms_norm_eps=0.5)
    model.generation_config.eos_token_id = 9
    for state, eps, eos in (model, 0.5, 9), (model.state_dict(), 1e-6, 2):
        tensorhaul.save(state, tmp_path / "out", config_from=tmp_path / "base", dtype="bf16")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert (loaded.config.rms_norm_eps, loaded.generation_config.eos_token_id) == (eps, eos)
        assert loaded.dtype == torch.bfloat16
        assert (tmp_path / "out/tokenizer.json").exists()


def test_a_plain_save_keeps_the_state_dict_and_adds_a_config_if_it_can(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    tensorhaul.save(model, tmp_path / "a")
    assert_same_tensors(read_folder(tmp_path / "a"), model.state_dict())
    assert_same_bits(
        logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a")), logits(model)
    )
    model.generation_config.temperature = 0.5
    tensorhaul.save(model, tmp_path / "b")
    assert_same_tensors(read_folder(tmp_path / "b"), model.state_dict())


def on_exporting_smollm(base, folder):
    warnings.filterwarnings("error", module=__name__)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    for module in [*model.model.layers, model]:
        fully_shard(module)
    tensorhaul.save(model, folder, dtype=torch.bfloat16, config_from=base)


@pytest.mark.full
def test_smollm_is_exported_from_three_ranks(tmp_path):
    transformers.AutoTokenizer.from_pretrained(HUB_MODEL).save_pretrained(tmp_path / "base")
    original = transformers.AutoModelForCausalLM.from_pretrained(HUB_MODEL)
    original.save_pretrained(tmp_path / "base")
    run_ranks(3, on_exporting_smollm, tmp_path / "base", tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_bits(logits(exported), logits(original))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert (tmp_path / "out/model.safetensors").read_bytes() == (
        tmp_path / "base/model.safetensors"
    ).read_bytes()
