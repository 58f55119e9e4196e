"""Small checkpoints from the real training frameworks, with those frameworks' own answers.

The frameworks are large, so the tests use the files in tests/data/trainers. This remakes them:

    cd tests/python && python -m support.trainers [NAME ...] [--into FOLDER]

Each fixture has `run/`, which the framework wrote, `base/config.json`, which describes the same
model to transformers, and `answer.safetensors`.
"""

from .. import ROOT

FIXTURES = ROOT / "tests/data/trainers"
