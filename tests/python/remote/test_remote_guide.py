"""Runs the examples of docs/remote.md."""

import torch
import transformers

import tensorhaul
from support import ROOT, assert_same_tensors
from support.manual import examples, run_python, run_shell

SAMPLE = ROOT / "samples/tiny-fp8"


def test_a_model_goes_from_the_hub_to_a_bucket_and_into_a_run(server):
    server.put("model-fp8", SAMPLE)
    assert "fp8 block 128x128" in run_shell(examples("docs/remote.md", "sh")[0]).stdout
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(SAMPLE))
    run_python("docs/remote.md", model=model.bfloat16())
    expected = tensorhaul.load(SAMPLE)
    assert_same_tensors(model.state_dict(), expected)
    saved = tensorhaul.load("s3://bucket/experiment-7/step-100")
    assert_same_tensors(saved["model"], expected)
