import importlib
import runpy
import sys
import types

import av
import pytest
import torch

from support.processes import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="package")
def shared():
    """The modules that the examples share, imported as a script beside them would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield types.SimpleNamespace(**{name: importlib.import_module(name) for name in ("common", "prompts", "tiny")})


@pytest.fixture(scope="package")
def folder(shared, tmp_path_factory):
    """A pipeline on disk, which has been moved since it was saved, as a downloaded one has."""
    saved = tmp_path_factory.mktemp("saved")
    shared.tiny.save_pipeline(saved)
    return saved.rename(saved.with_name(f"{saved.name}-moved"))


@pytest.fixture
def run(shared, graphs, monkeypatch, tmp_path, capsys):
    """Runs an example in this process, on a small clip. Gives what it printed, and its video before compression."""
    write_video, written = shared.common.write_video, []

    def record(frames, audio, sampling_rate, path):
        written.append((frames.cpu(), audio.cpu(), path))
        write_video(frames, audio, sampling_rate, path)

    def run(name, *arguments):
        small = ["--size", "64x32", "--steps", "2", "--output", tmp_path / "out.mp4"]
        monkeypatch.setattr(sys, "argv", [name, *map(str, [*small, *arguments])])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        frames, audio, path = written.pop()
        return types.SimpleNamespace(frames=frames, audio=audio, path=path, printed=capsys.readouterr().out)

    monkeypatch.setattr(shared.common, "write_video", record)
    return run


@pytest.fixture
def stock(shared, folder):
    """The oracle: diffusers' whole pipeline as its manual loads it, with the full text encoder and no int8."""
    from diffusers import ModularPipeline

    def stock(workflow="t2va", prepare=lambda pipe: None, prompt=shared.common.PROMPT, **inputs):
        pipe = ModularPipeline.from_pretrained(str(folder), workflow=workflow)
        pipe.update_components(processor=shared.prompts.StillsProcessor.from_pretrained(folder, subfolder="processor"))
        pipe.load_components(dtype=torch.bfloat16)
        prepare(pipe.to(shared.common.DEVICE))
        generator = torch.Generator().manual_seed(0)
        state = pipe(
            prompt=prompt, width=64, height=32, num_inference_steps=2, generator=generator, output_type="pt", **inputs
        )
        return types.SimpleNamespace(frames=state.videos[0].cpu(), audio=state.audio[0].cpu())

    return stock


@pytest.fixture
def read_video():
    """A file's frames [time, 3, height, width] from 0 to 1, its audio [2, samples], and their lengths in seconds."""

    def read(path):
        with av.open(str(path)) as file:
            frames = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]
            fps = file.streams.video[0].average_rate
        with av.open(str(path)) as file:
            audio = torch.cat([torch.from_numpy(frame.to_ndarray()) for frame in file.decode(audio=0)], dim=1)
            rate = file.streams.audio[0].rate
        return torch.stack(frames).permute(0, 3, 1, 2) / 255, audio, (float(len(frames) / fps), audio.shape[1] / rate)

    return read
