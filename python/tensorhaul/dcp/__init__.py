"""Drop-in replacements for parts of `torch.distributed.checkpoint`."""

from torch.distributed.checkpoint.format_utils import DynamicMetaLoadPlanner

from ._broadcasting import BroadcastingTorchSaveReader
from ._filesystem import FileSystemReader, dcp_to_torch_save, torch_save_to_dcp
from ._huggingface import HuggingFaceStorageReader, QuantizedHuggingFaceStorageReader
from ._writer import FileSystemWriter

__all__ = [
    "BroadcastingTorchSaveReader",
    "DynamicMetaLoadPlanner",
    "FileSystemReader",
    "FileSystemWriter",
    "HuggingFaceStorageReader",
    "QuantizedHuggingFaceStorageReader",
    "dcp_to_torch_save",
    "torch_save_to_dcp",
]
