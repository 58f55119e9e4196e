"""The real TransferQueue's serial_utils, without the package's __init__, which needs Ray."""

import importlib
import importlib.util
import sys

_spec = importlib.util.find_spec("transfer_queue")
assert _spec is not None, "TransferQueue is missing; see requirements/test-packing-nodeps.txt"
sys.modules["transfer_queue"] = importlib.util.module_from_spec(_spec)
original = importlib.import_module("transfer_queue.utils.serial_utils")
