"""vLLM's real loader code, with our load format and with its own."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

import tensorhaul
from serving.vllm_ranks import load_on_ranks
from support import HUB_MODEL, assert_same_tensors, read_folder
from support.mock_server import KEY, SECRET, MockServer
from support.models import tiny

pytestmark = pytest.mark.full

SIZES = {
    "vocab_size": 250,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_hidden_layers": 12,
}
EXPERTS = {"num_local_experts": 6, "moe_intermediate_size": 512, "num_hidden_layers": 3}
EXPERT_PARALLEL = {"enable_expert_parallel": True}
PIPELINE = {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
# For each, the folder and vLLM's other arguments.
PUBLISHED = {
    "dense": ("dense", {}),
    "dense as float32": ("dense", {"dtype": "float32"}),
    "dense in a pipeline": ("dense", PIPELINE),
    "tied": ("tied", {}),
    "experts": ("experts", {}),
    "expert-parallel": ("experts", EXPERT_PARALLEL),
    "fp8": ("fp8", {}),
    "dequantized": ("dequantized", {}),
    "tied with its head": ("tied with its head", {}),
    "gemma": ("gemma", {}),
    "mixtral": ("mixtral", {}),
}


def ours(model, **options):
    return {"model": model, "load_format": "tensorhaul", "model_loader_extra_config": options}


# For each job, the published one whose parameters it must give.
SAME = {
    "a run": ("dense", ours("config", path="run", select="model")),
    "a run with its config": ("dense", ours("run with config", select="model")),
    "a run of experts": ("experts", ours("experts", path="run of experts")),
    "torch.save": ("dense", ours("config", path="state.pt")),
    "a bucket": ("dense", ours("s3://bucket/dense")),
    "experts in a bucket": ("expert-parallel", ours("s3://bucket/experts") | EXPERT_PARALLEL),
    "a run in a bucket": ("dense", ours("config", path="s3://bucket/run", select="model")),
    "fp8 for a plain model": ("dequantized", ours("config", path="fp8")),
    "a tied run": ("tied", ours("tied", path="tied run")),
    "a head that was saved once": ("tied with its head", ours("tied with its head", path="tied")),
    "a tied run of gemma": ("gemma", ours("gemma", path="gemma.pt")),
    "a run with other names than its files": ("mixtral", ours("mixtral", path="mixtral.pt")),
    "a revision": ("dense", ours("hf://org/dense") | {"revision": "refs/pr/1"}),
    "reloaded": ("dense", ours("config", path="run", select="model") | {"reload": [None]}),
    "reloaded from its base": ("dense", ours("dense", path="dequantized") | {"reload": ["dense"]}),
    "reloaded from a later step": (
        "dense",
        ours("config", path="first step", select="model") | {"reload": ["run", None]},
    ),
}
REFUSED = {
    "a lost layer": (ours("config", path="lacking.safetensors"), "layers.3.mlp.down_proj.weight"),
    "a lost expert": (
        ours("experts' config", path="fewer.pt"),
        "lacks 'model.layers.1.mlp.experts.4.",
    ),
    "a wider model": (ours("dense", path="wide.pt"), "may not be the model"),
    "a trained head": (ours("tied", path="dense"), "set tie_word_embeddings to false"),
    "plain weights for fp8": (ours("fp8", path="dense"), "config is that of a quantized model"),
    "a misspelt option": (ours("dense", selct="model"), "there is no option 'selct'"),
    "a quoted flag": (ours("dense", verify="false"), "'verify' takes a bool"),
    "a bucket without a config": (ours("s3://bucket/run"), "give this as the option 'path'"),
}


def write_checkpoints(folder):
    dense = tiny(**SIZES).bfloat16()
    tied = tiny(**SIZES, tie_word_embeddings=True).bfloat16()
    experts = tiny("Qwen3MoeForCausalLM", **SIZES | EXPERTS).bfloat16()
    for name, model in ("dense", dense), ("tied", tied), ("experts", experts):
        for parameter in model.parameters():
            parameter.data.normal_()
        model.save_pretrained(folder / name, max_shard_size="10MB")
    dense.config.save_pretrained(folder / "config")
    tensorhaul.convert(folder / "dense", folder / "fp8", quantize="fp8")
    tensorhaul.convert(folder / "fp8", folder / "dequantized", dequantize=True)
    master = {name: tensor.float() for name, tensor in dense.state_dict().items()}
    dcp.save({"model": master, "step": 7, "moments": torch.ones(9)}, checkpoint_id=folder / "run")
    dcp.save(experts.state_dict(), checkpoint_id=folder / "run of experts")
    dcp.save(tied.state_dict(), checkpoint_id=folder / "tied run")
    shutil.copytree(folder / "run", folder / "run with config")
    dense.config.save_pretrained(folder / "run with config")
    torch.save(torch.compile(dense).state_dict(), folder / "state.pt")
    tied.config.save_pretrained(folder / "tied with its head")
    copies = {name: tensor.clone() for name, tensor in tied.state_dict().items()}
    save_file(copies, folder / "tied with its head/model.safetensors")
    dcp.save(
        {"model": {name: tensor + 1 for name, tensor in master.items()}},
        checkpoint_id=folder / "first step",
    )
    torch.save(tiny(**SIZES | {"intermediate_size": 1024}).state_dict(), folder / "wide.pt")
    experts.config.save_pretrained(folder / "experts' config")
    split = read_folder(folder / "experts")
    torch.save({n: t for n, t in split.items() if "1.mlp.experts.4." not in n}, folder / "fewer.pt")
    for name, architecture in ("gemma", "Gemma2ForCausalLM"), ("mixtral", "MixtralForCausalLM"):
        model = tiny(architecture, **SIZES | {"num_hidden_layers": 2}).bfloat16()
        model.save_pretrained(folder / name)
        torch.save(model.state_dict(), folder / f"{name}.pt")
    del master["model.layers.3.mlp.down_proj.weight"]
    save_file(master, folder / "lacking.safetensors")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    write_checkpoints(folder)
    return folder


@pytest.fixture(scope="module")
def reports(folder):
    jobs = {f"its {name}": {"model": model} | more for name, (model, more) in PUBLISHED.items()}
    jobs |= {name: ours(model) | more for name, (model, more) in PUBLISHED.items()}
    jobs |= {name: job for name, (_, job) in SAME.items()}
    jobs |= {name: job for name, (job, _) in REFUSED.items()}
    with MockServer() as server, pytest.MonkeyPatch.context() as patch:
        for name in "dense", "experts", "run":
            server.put(name, folder / name)
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HOME", str(folder / "hub"))
        patch.delenv("HF_HUB_CACHE", raising=False)
        reports = load_on_ranks(folder, jobs)
        revisions = {request.path.partition("/revision/")[2] for request in server.log}
    return reports | {"revisions": revisions}


def assert_same_models(reports, name, expected):
    for report, its_own in zip(reports[name], reports[f"its {expected}"], strict=True):
        assert its_own["error"] is None, its_own["trace"]
        assert report["error"] is None, report["trace"]
        assert_same_tensors(report["parameters"], its_own["parameters"])


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_rank_gets_what_vllms_own_loader_gives_and_reads_only_that(reports, folder, name):
    assert_same_models(reports, name, name)
    stored = sum(
        file.stat().st_size for file in (folder / PUBLISHED[name][0]).glob("*.safetensors")
    )
    widening = 2 if name == "dense as float32" else 1
    for report in reports[name]:
        assert report["warnings"] == []
        assert 0.45 < sum(report["reads"]) / widening / stored < 0.55


@pytest.mark.parametrize("name", SAME)
def test_it_serves_whatever_we_open(reports, name):
    assert_same_models(reports, name, SAME[name][0])
    expected = 1 if name == "torch.save" else 0
    assert [len(report["warnings"]) for report in reports[name]] == [expected, expected]


@pytest.mark.parametrize("name", ["a bucket", "experts in a bucket"])
def test_a_bucket_is_read_in_batches_with_little_waste(reports, name):
    for remote, local in zip(reports[name], reports[SAME[name][0]], strict=True):
        assert len(remote["reads"]) < 0.6 * len(local["reads"])
        assert sum(remote["reads"]) < 1.1 * sum(local["reads"])


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_the_model_is_refused_on_every_rank(reports, name):
    for report in reports[name]:
        assert REFUSED[name][1] in (report["error"] or "")


def test_the_hub_is_asked_for_the_revision(reports):
    assert "refs/pr/1" in reports["revisions"]
    assert "main" not in reports["revisions"]


def test_the_plug_in_imports_nothing_unless_it_is_used(reports):
    for imported, report in zip(reports["plug-in"], reports["its dense"], strict=True):
        assert "_tensorhaul_vllm" in imported
        assert "vllm.model_executor.model_loader" not in imported
        assert not report["has_tensorhaul"]


def test_a_published_model_and_its_run_give_the_logits_of_transformers(tmp_path):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    published = snapshot_download(HUB_MODEL, allow_patterns=patterns)
    model = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(published)("The capital of France is")
    with torch.no_grad():
        expected = [model(torch.tensor([tokens.input_ids])).logits[0]]
        model.model.layers[7].mlp.down_proj.weight.mul_(0.5)
        expected.append(model(torch.tensor([tokens.input_ids])).logits[0])
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "run")
    more = {"dtype": "float32", "tokens": tokens.input_ids}
    jobs = {
        "hub": ours(published) | more,
        "run": ours(published, path="run", select="model") | more,
    }
    reports = load_on_ranks(tmp_path, jobs, ranks=3)
    assert (expected[0] - expected[1]).abs().max() > 0.1
    for name, logits in zip(jobs, expected, strict=True):
        first = reports[name][0]
        assert first["error"] is None, first["trace"]
        assert first["warnings"] == []
        torch.testing.assert_close(first["logits"], logits, atol=1e-3, rtol=0)
