"""Drop-in replacements for parts of `torch.distributed.checkpoint`."""

from ._huggingface import HuggingFaceStorageReader, QuantizedHuggingFaceStorageReader

__all__ = ["HuggingFaceStorageReader", "QuantizedHuggingFaceStorageReader"]
