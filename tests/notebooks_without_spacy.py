"""What `make test` runs in place of `nbdev_test` where spaCy's English model is missing.

Each notebook runs until it asks for the model, so there is no list of those that need it. Any other error is a failure.
"""

import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

from fastcore.parallel import num_cpus, parallel
from nbdev.config import get_config
from nbdev.doclinks import nbglob
from nbdev.test import test_nb

REFUSAL = "this needs spaCy's English model"


def passes(path):
    with redirect_stderr(StringIO()) as traceback:
        finished, _ = test_nb(path, skip_flags=get_config().tst_flags.split())
    if finished:
        return True
    if REFUSAL in traceback.getvalue().rstrip().rpartition("\n")[-1]:
        print(f"Skipped the rest of {path.name}: it needs python -m spacy download en_core_web_sm", flush=True)
        return True
    print(traceback.getvalue(), file=sys.stderr, flush=True)
    return False


if __name__ == "__main__":
    paths = sorted(Path(name).absolute() for name in sys.argv[1:] or nbglob())
    passed = parallel(passes, paths, n_workers=min(num_cpus(), 8))  # as many as nbdev_test takes
    failed = [path.name for path, ok in zip(paths, passed, strict=True) if not ok]
    sys.exit(f"These notebooks failed: {', '.join(failed)}" if failed else 0)
