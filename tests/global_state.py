"""Run in a new process: prints what importing fewsight, and then reaching each public name, changed.

Libraries add warning filters and variables of their own on import, as they would for anyone. So whatever
happens while one of them is being imported is taken as the new starting point.
"""

import builtins
import json
import logging
import os
import random
import signal
import sys
import threading
import warnings


def plain_state():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "random": random.getstate(),
        "threads": threading.active_count(),
        "path": list(sys.path),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, signal.getsignal(signal.SIGINT)),
        "logging": {
            name: (log.level, list(log.handlers), log.propagate)
            for name, log in loggers.items()
            if isinstance(log, logging.Logger) and (log.level or log.handlers)
        },
    }


def library_state():
    return {
        "numpy": (np.random.get_state()[1].tobytes(), np.geterr(), np.get_printoptions()),
        "torch seed": torch.get_rng_state().numpy().tobytes(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "torch modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "cudnn": torch.backends.cudnn.benchmark,
        # Reading the backend through rcParams would choose one.
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "pyplot": "matplotlib.pyplot" in sys.modules,
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
    }


def differing(before, after):
    return [name for name in before if before[name] != after[name]]


before = plain_state()
import fewsight  # noqa: E402

found = {
    "loaded by import": sorted({"torch", "numpy", "pydantic", "matplotlib", "PIL"} & sys.modules.keys()),
    "changed by import": differing(before, plain_state()),
}

import matplotlib  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image, ImageFile  # noqa: E402

real_import, changed = builtins.__import__, set()
before, libraries_before = plain_state(), library_state()


def watched_import(name, globals=None, *rest, **options):
    global before
    if not (globals or {}).get("__name__", "").startswith("fewsight") or name.startswith("fewsight"):
        return real_import(name, globals, *rest, **options)
    changed.update(differing(before, plain_state()))
    try:
        return real_import(name, globals, *rest, **options)
    finally:
        before = plain_state()


builtins.__import__ = watched_import
for public in fewsight.__all__:
    getattr(fewsight, public)
import fewsight.extend  # noqa: E402

changed.update(differing(before, plain_state()), differing(libraries_before, library_state()))
print(json.dumps(found | {"changed by names": sorted(changed)}))
