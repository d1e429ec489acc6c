"""Timing a few kernel settings on a card that we have no measurements for, and keeping the winner on disk."""

import hashlib
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from .. import messages

_ROUNDS = 5


def fastest(runs: Sequence[Callable[[], object]]) -> int:
    """The index of the fastest. They take turns, because a card slows down as it reaches its power limit."""
    times = zip(*([_milliseconds(run) for run in runs] for _ in range(_ROUNDS)), strict=True)
    medians = [statistics.median(samples) for samples in times]
    return medians.index(min(medians))


def _milliseconds(run: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()  # keeps the GPU busy while the timed launch is queued
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _card(device: torch.device) -> str:
    import triton

    return f"{torch.cuda.get_device_name(device)} triton {triton.__version__}"


def _file(device: torch.device, label: str) -> Path:
    """A file for each choice, so that processes which share the folder need no lock."""
    folder = os.environ.get("CONVROT_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "convrot")
    return Path(folder).expanduser() / hashlib.sha256(f"{_card(device)} {label}".encode()).hexdigest()[:32]


def recall(device: torch.device, label: str) -> str | None:
    """The name of the kernel that won before. A damaged file names none, so the timing is repeated."""
    try:
        return _file(device, label).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


def remember(device: torch.device, label: str, name: str) -> None:
    file = _file(device, label)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name, encoding="utf-8")
    except OSError as error:
        messages.warn(f"kernel timings cannot be kept in {file.parent} ({error.strerror}); set CONVROT_CACHE_DIR")
