"""Whole models on real gloo ranks. Each `on_` function runs on every rank."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from rank_support import assert_gathers_to, run_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorhaul
from support import HUB_MODEL, assert_same_bits
from support.architectures import everything, logits, on_meta, saved, tiny_llama

ARCHITECTURES = [
    "LlavaForConditionalGeneration",
    "Kimi_K25Model",
    "InklingModel",
    "Ernie4_5_VLMoeModel",
]


def on_loading_architectures(folder):
    warnings.filterwarnings("error", module=__name__)
    for name in ARCHITECTURES:
        config, expected = torch.load(folder / f"{name}.pt", weights_only=False)
        for broadcast in False, True:
            model = on_meta(getattr(transformers, name), config)
            for module in reversed(list(model.modules())):
                if isinstance(module, transformers.PreTrainedModel):
                    fully_shard(module)
            path = None if broadcast and dist.get_rank() else folder / name
            assert tensorhaul.load_into(model, path, broadcast=broadcast, device="cpu") == ([], [])
            assert_gathers_to(everything(model), expected)


def test_rules_apply_under_fsdp(tmp_path):
    for name in ARCHITECTURES:
        model, config = saved(getattr(transformers, name), tmp_path / name)
        torch.save((config, everything(model)), tmp_path / f"{name}.pt")
    run_ranks(2, on_loading_architectures, tmp_path)


def loss(model):
    tokens = torch.arange(1, 24).unsqueeze(0)
    return model(tokens, labels=tokens, use_cache=False).loss


def on_training_from_meta(path):
    whole = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(whole.config, dtype="float32").eval()
    for i, layer in enumerate(model.model.layers):
        model.model.layers[i] = fully_shard(checkpoint_wrapper(layer))
    fully_shard(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=1e-4) for m in (model, whole)]
    assert tensorhaul.load_into(model, path, device="cpu") == ([], [])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    first = [loss(model), loss(whole)]
    assert_same_bits(*first)
    for value, optimizer in zip(first, optimizers, strict=True):
        value.backward()
        optimizer.step()
    second = loss(model).item()
    assert second == pytest.approx(loss(whole).item(), rel=1e-4) and second < first[0].item()
    return first[0].item()


def test_a_meta_model_under_fsdp_trains_as_the_whole_one(tmp_path):
    tiny_llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    run_ranks(3, on_training_from_meta, tmp_path)


@pytest.mark.full
def test_a_hub_model_under_fsdp_has_the_loss_of_the_whole_one():
    from huggingface_hub import snapshot_download

    path = snapshot_download(HUB_MODEL, allow_patterns=["*config.json", "model.safetensors"])
    run_ranks(2, on_training_from_meta, path)


def on_tensor_parallelism(path):
    whole = transformers.AutoModelForCausalLM.from_pretrained(path)
    model = on_meta(type(whole), whole.config)
    plan = {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    assert tensorhaul.load_into(model, path, device="cpu") == ([], [])
    assert_gathers_to(everything(model), everything(whole))


def test_a_head_that_tensor_parallelism_has_untied_is_filled(tmp_path):
    tiny_llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    run_ranks(2, on_tensor_parallelism, tmp_path)


def on_wrapping_and_failing(path):
    whole = transformers.AutoModelForCausalLM.from_pretrained(path)
    parallel = torch.nn.parallel.DistributedDataParallel(tiny_llama())
    assert tensorhaul.load_into(parallel, path) == ([], [])
    assert_same_bits(logits(parallel), logits(whole))

    torch.manual_seed(1)
    new = on_meta(transformers.LlamaForSequenceClassification, whole.config)
    tensorhaul.load_into(new, path, strict=False, device="cpu")
    torch.manual_seed(1)
    sharded = fully_shard(on_meta(type(new), whole.config))
    tensorhaul.load_into(sharded, path, strict=False, device="cpu")
    assert_gathers_to(everything(sharded), everything(new))

    for broadcast in False, True:
        model = fully_shard(on_meta(type(whole), whole.config))
        if dist.get_rank() == 1:
            model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
        with pytest.raises(tensorhaul.UnsupportedError, match="'table'"):
            tensorhaul.load_into(model, path, broadcast=broadcast, device="cpu")


def test_ddp_a_new_head_and_a_buffer_that_one_rank_cannot_make(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    run_ranks(2, on_wrapping_and_failing, tmp_path)
