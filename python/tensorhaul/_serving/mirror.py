"""A local copy of a remote model's config and tokenizer, for code that reads no URL."""

from __future__ import annotations

import hashlib
import pathlib
import tempfile

from .. import _core
from .._errors import NotFoundError
from .weights import Options


def mirror_side_files(url: str, options: Options, cache: pathlib.Path) -> str:
    """The folder is named by its contents, so servers can share it and it is never stale."""
    files = dict(_core.side_files_of(url, options.source))
    if not files.keys() & {"config.json", "params.json"}:
        raise NotFoundError(
            f"{_core.shown_path(url)}: there is no config.json with it; serve the model that it "
            "was trained from, and give this as the option 'path'"
        )
    listing = [(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()]
    folder = cache / hashlib.sha256(ascii(listing).encode()).hexdigest()[:32]
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        # Each file is replaced whole, which also mends a copy that has been damaged.
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            draft = pathlib.Path(scratch, "draft")
            draft.write_bytes(data)
            draft.replace(folder / name)
    return str(folder)
