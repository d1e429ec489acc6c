"""The same tests run against the stand-in, or against ComfyUI itself if COMFYUI_PATH names a checkout of it."""

import os

import pytest

from convrot_compile.ops import launch
from support.comfy_hosts import ComfyUI, StandIn


@pytest.fixture(scope="session")
def host():
    checkout = os.environ.get("COMFYUI_PATH")
    return ComfyUI(checkout) if checkout else StandIn()


@pytest.fixture
def matmuls(monkeypatch):
    """(weight codes, epilogue) of each product that reaches our matmul."""
    seen, matmul = [], launch.matmul

    def spy(codes, steps, weights, outs, epilogue):
        seen.append((weights[0].codes, epilogue))
        matmul(codes, steps, weights, outs, epilogue)

    monkeypatch.setattr(launch, "matmul", spy)
    return seen
