"""The local copy that a server gets of a remote model's small files."""

import json
from pathlib import Path

import torch

from support import write_folder
from support.mock_server import KEY, SECRET, MockServer
from tensorhaul._serving.mirror import mirror_side_files
from tensorhaul._serving.weights import Options


def test_it_has_all_that_a_server_reads_by_itself_and_follows_changes(tmp_path, monkeypatch):
    model = write_folder(tmp_path / "model", {"w": torch.ones(2)}, config={"model_type": "bert"})
    write_folder(model / "2_Dense", {"linear.weight": torch.ones(2, 3)}, config={})
    write_folder(model / "onnx", {"w": torch.ones(2)})
    (model / "modules.json").write_text(
        json.dumps([{"path": ""}, {"path": "2_Dense"}, {"path": "3_Norm"}])
    )
    copies = []
    with MockServer() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        for text in "old", "new", "new":
            (model / "tokenizer.json").write_text(text)
            server.put("m", model)
            copies.append(Path(mirror_side_files("s3://bucket/m", Options(), tmp_path / "cache")))
    assert copies[0] != copies[1] == copies[2]
    files = {str(path.relative_to(copies[1])): path for path in copies[1].rglob("*.*")}
    expected = (
        "2_Dense/config.json 2_Dense/model.safetensors config.json modules.json tokenizer.json"
    )
    assert sorted(files) == expected.split()
    assert all(path.read_bytes() == (model / name).read_bytes() for name, path in files.items())
