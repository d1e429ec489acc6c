"""Encoding a prompt, and keeping the result in a file, so that the next run need not load the text encoder."""

import argparse
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import common
import convrot_compile

FORMAT, VERSION = "convrot_compile.prompt_embeddings", "1"
TENSORS = ["prompt_embeds", "text_token_tags"]  # the pipeline's own names for them


class StillsProcessor(transformers.Qwen3VLProcessor):
    """Qwen3-VL's processor without its video half, which needs torchvision and which only reference videos use."""

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: Any = None, **_: Any) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def embeddings(args: argparse.Namespace, **keyframes: Image.Image) -> dict[str, torch.Tensor]:
    """The arguments that the denoising stage takes in place of a prompt. The encoder also looks at the keyframes."""
    about = {"keyframes": fingerprint(keyframes, args.width, args.height), "tiny": str(args.tiny)}
    if args.embeddings and args.embeddings.exists():
        tensors = load(args.embeddings, about if args.prompt is None else about | {"prompt": args.prompt})
    else:
        prompt = common.PROMPT if args.prompt is None else args.prompt
        if not prompt and not keyframes:
            raise SystemExit("the prompt is empty")
        tensors = encode(args, prompt, keyframes)
        common.free_memory()
        if args.embeddings:
            save(args.embeddings, tensors, about | {"prompt": prompt})
    return tensors | {"prompt_embeds": tensors["prompt_embeds"].to(common.DEVICE)}


def encode(args: argparse.Namespace, prompt: str, keyframes: dict[str, Image.Image]) -> dict[str, torch.Tensor]:
    pipe = common.load_pipeline(
        args.model,
        ["before_encode", "text_encoder"],
        "fl2va" if keyframes else "t2va",
        processor=StillsProcessor.from_pretrained(args.model, subfolder="processor"),
        text_encoder=convrot_compile.load_text_encoder(args.model, common.DEVICE, dtype=common.DTYPE, offload=True),
    )
    canvas = {"height": args.height, "width": args.width} if keyframes else {}
    return {name: tensor.cpu() for name, tensor in pipe(prompt=prompt, **keyframes, **canvas, output=TENSORS).items()}


def fingerprint(keyframes: dict[str, Image.Image], width: int | None, height: int | None) -> str:
    """The encoder sees a keyframe at the video's size, so that counts too. A prompt alone serves every size."""
    digest = hashlib.sha256()
    for name, image in sorted(keyframes.items()):
        digest.update(f"{name} {image.size} {width} {height}".encode() + image.tobytes())
    return digest.hexdigest() if keyframes else ""


def save(path: Path, tensors: dict[str, torch.Tensor], about: dict[str, str]) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        save_file(tensors, partial, {"format": FORMAT, "version": VERSION} | about)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    print(f"Saved the prompt's embeddings to {path}")


def load(path: Path, expected: dict[str, str]) -> dict[str, torch.Tensor]:
    """Embeddings of another request would make a good video of the wrong thing, so they are refused."""
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise SystemExit(f"{path} does not hold prompt embeddings")
            if about.get("version") != VERSION:
                raise SystemExit(f"{path} has version {about.get('version')} of the format, and this reads {VERSION}")
            tensors = {name: file.get_tensor(name) for name in TENSORS}
    except (SafetensorError, OSError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from error
    differences = {
        "prompt": f"another prompt, {about.get('prompt')!r}",
        "keyframes": "other keyframes, or another size",
        "tiny": "the tiny model" if about.get("tiny") == "True" else "a real model",
    }
    for key, value in expected.items():
        if about.get(key) != value:
            raise SystemExit(f"{path} was made for {differences[key]}: give --embeddings a new file name")
    print(f"Using the embeddings in {path}, of {about.get('prompt')!r}")
    return tensors
