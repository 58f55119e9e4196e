"""Has botocore find the AWS keys that the core cannot: those of roles, SSO and instances.

It runs as a process of its own, so that any native thread can renew the keys without the GIL.
"""

from __future__ import annotations

import importlib.util
import sys

from . import _core

_PRINT_KEYS = """
import sys
sys.path[:] = sys.argv[1:]
import json, botocore.session
found = botocore.session.get_session().get_credentials()
if found is None:
    sys.exit("it found none")
key, secret, token = found.get_frozen_credentials()[:3]
expiry = getattr(found, "_expiry_time", None)
keys = {"AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token}
print(json.dumps(keys | {"Expiration": expiry and expiry.isoformat()}))
"""


def offer() -> None:
    # A frozen program's executable is no interpreter.
    has_python = sys.executable and not getattr(sys, "frozen", False)
    if has_python and ("botocore" in sys.modules or importlib.util.find_spec("botocore")):
        _core.set_key_command([sys.executable, "-c", _PRINT_KEYS, *filter(None, sys.path)])
