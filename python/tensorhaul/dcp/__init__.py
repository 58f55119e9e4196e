"""Drop-in replacements for parts of `torch.distributed.checkpoint`."""

from ._filesystem import FileSystemReader, dcp_to_torch_save, torch_save_to_dcp
from ._huggingface import HuggingFaceStorageReader, QuantizedHuggingFaceStorageReader

__all__ = [
    "FileSystemReader",
    "HuggingFaceStorageReader",
    "QuantizedHuggingFaceStorageReader",
    "dcp_to_torch_save",
    "torch_save_to_dcp",
]
