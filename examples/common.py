"""What the examples share: their arguments, diffusers' H3 pipeline in stages, a timer and the video file."""

import argparse
import atexit
import contextlib
import gc
import importlib.util
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.modular_pipelines import ModularPipeline, SequentialPipelineBlocks
from diffusers.utils.export_utils import encode_video
from PIL import Image, ImageOps

import tiny

DEVICE = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
)
DTYPE = torch.bfloat16
FPS = 24
PROMPT = "A lighthouse keeper climbs the spiral stairs in a storm. Rain drums on the glass, and thunder rolls."
COMPILING_STEPS = 2  # the first step has one timestep and the later ones have more, so each of the two compiles


def parser(description: str | None, output: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=source, help="MiniMaxAI/MiniMax-H3, or a folder like it (default: tiny, with random weights)")
    add("--prompt", help="default: the one in --embeddings, or a lighthouse in a storm")
    add("--embeddings", type=Path, metavar="FILE", help="read the encoded prompt from this file, or else save it there")
    add("--size", type=size, metavar="WxH", help="multiples of 32 (default: H3's own, 1344x768 at 16:9)")
    add("--frames", type=int, default=124, help="at 24 a second, rounded up to 17n + 5 (default: 124)")
    add("--steps", type=int, help="diffusers' num_inference_steps: the model runs one time fewer (default: 50)")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path(output), metavar="FILE", help=f"default: {output}")
    return parser


def source(text: str) -> str:
    """A path that exists, or what can be a name on the hub: owner/repository, perhaps with a path inside it."""
    path = os.path.expanduser(text)
    on_hub = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(/[\w.-]+)*", text)
    if os.path.exists(path) or (on_hub and not os.path.exists(on_hub[1]) and not on_hub[2].endswith(".safetensors")):
        return path
    raise argparse.ArgumentTypeError(f"{text}: no such file or folder, and not a hub name")


def size(text: str) -> tuple[int, int]:
    width, height = map(int, text.lower().split("x"))
    if min(width, height) <= 0 or width % 32 or height % 32:
        raise argparse.ArgumentTypeError(f"width and height must be multiples of 32, not {text}")
    return width, height


def image(path: str) -> Image.Image:
    try:
        with Image.open(os.path.expanduser(path)) as file:
            return ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Refuses now what would otherwise fail after minutes of loading. Without --model, writes the tiny one."""
    args = parser.parse_args()
    if not 108 <= args.frames <= 345:
        parser.error(f"H3 makes 5 to 15 seconds, so --frames must round up to between 124 and 345, not {args.frames}")
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")
    for path in filter(None, (args.output, args.embeddings)):
        if not path.parent.is_dir() or path.is_dir():
            parser.error(f"cannot write {path}: name a file in a folder that exists")
    if args.output.suffix.lower() not in (".mp4", ".mkv", ".mov"):
        parser.error(f"--output must end in .mp4, .mkv or .mov, not {args.output.name}")
    if importlib.util.find_spec("av") is None:
        parser.error("writing a video needs PyAV: pip install av")

    args.tiny = args.model is None
    if args.tiny:
        print("No --model: using a tiny pipeline with random weights. Its output is noise.")
        args.model = tempfile.mkdtemp(prefix="tiny-h3-")
        atexit.register(shutil.rmtree, args.model, ignore_errors=True)
        tiny.save_pipeline(Path(args.model))
    args.steps = args.steps or (5 if args.tiny else 50)
    args.width, args.height = args.size or ((64, 64) if args.tiny else (None, None))
    return args


def load_pipeline(model: str, stages: list[str], workflow: str = "t2va", **components: Any) -> ModularPipeline:
    """Some stages of diffusers' H3 pipeline, with the given components and the others that those stages need.

    The stages are "before_encode", "text_encoder", "vae_encoder", "denoise" and "decode". The text encoder and the
    transformer are 66 GB each, so the examples never hold both.
    """
    blocks = diffusers.MiniMaxH3Blocks().get_workflow(workflow).sub_blocks
    chosen = {name: block for name, block in blocks.items() if name.split(".")[0] in stages}
    pipe = SequentialPipelineBlocks.from_blocks_dict(chosen).init_pipeline(model)
    pipe.update_components(**components)
    pipe.load_components(dtype=DTYPE)
    if missing := [name for name, component in pipe.components.items() if component is None]:  # diffusers only warns
        raise SystemExit(f"could not load {', '.join(missing)} from {model}")
    return pipe


def request(args: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's arguments. The noise is drawn on the CPU, so that a seed gives the same on every device."""
    clip = {"height": args.height, "width": args.width, "num_frames": args.frames}
    return clip | {"num_inference_steps": args.steps, "generator": torch.Generator().manual_seed(args.seed)}


def free_memory() -> None:
    """Call it after dropping a model: hooks and compiled code keep one alive in reference cycles."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def timing(transformer: torch.nn.Module) -> Iterator[list[float]]:
    """Gives a list that fills with the seconds of each step."""
    seconds: list[float] = []

    def now() -> float:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize(DEVICE)
        return time.perf_counter()

    with (
        transformer.register_forward_pre_hook(lambda *_: seconds.append(now())),
        transformer.register_forward_hook(lambda *_: seconds.append(now() - seconds.pop())),
    ):
        yield seconds


def time_per_step(seconds: list[float]) -> str:
    compiling, steady = seconds[:COMPILING_STEPS], seconds[COMPILING_STEPS:]
    if not steady:
        return f"{statistics.mean(compiling):.3g} s per step, compilation included (give more --steps to leave it out)"
    return (
        f"{statistics.median(steady):.3g} s per step (median of {len(steady)}; "
        f"the {len(compiling)} before them, which compile, took {sum(compiling):.1f} s)"
    )


def write_video(frames: torch.Tensor, audio: torch.Tensor, sampling_rate: int, path: Path) -> None:
    """`frames` is [time, 3, height, width] from 0 to 1, and `audio` is [2, samples]."""
    frames, audio = frames.cpu(), audio.cpu()
    if not (frames.sum().isfinite() and audio.sum().isfinite()):  # they would be written as black and as silence
        raise SystemExit(f"the result has NaN or infinite values, so {path} was not written")
    pixels = frames.mul(255).round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    encode_video(pixels, FPS, str(path), audio=audio, audio_sample_rate=sampling_rate)
    print(f"Wrote {path}: {len(pixels)} frames of {pixels.shape[2]}x{pixels.shape[1]}, with sound")
