"""The worker's side of package.py's `Worker`, and how it times its work."""

import importlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds until the GPU has finished, and the result."""
    # Not at the top, since package.py imports its worker and needs no PyTorch.
    synchronize = importlib.import_module("torch").cuda.synchronize
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - started, result


def explain(error: Exception) -> str:
    return f"({type(error).__name__}: {' '.join(str(error).split())[:160]})"


def serve(prepare: Callable[[], Callable[[], dict[str, Any]]]) -> None:
    """Answers once `prepare` has given what measures, and again with the figures."""
    warnings.simplefilter("ignore")
    # What a library prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        measure, torch = prepare(), importlib.import_module("torch")
        about = (
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {os.cpu_count()} CPUs"
        )
        print(json.dumps({"about": about}), file=answers)
        sys.stdin.read()
        result = measure()
    except ImportError as error:
        result = {"error": f"MISSING ({str(error)[:60]})"}
    except Exception as error:
        result = {"error": explain(error)}
    print(json.dumps(result), file=answers)
