"""From prompt to video file on a 24 GB card in a PC with 64 GB of RAM, with a ComfyUI file and LoRAs.

    python examples/small_card.py                              # tiny random weights: runs anywhere, makes noise
    python examples/small_card.py --model MiniMaxAI/MiniMax-H3 --size 832x480 --prompt "..." \\
        --transformer minimax_h3_fl2va_pruned_int8_convrot.safetensors --lora style.safetensors:0.8

The text encoder, the transformer and the decoders take turns in memory. docs/small-cards.md has the budget.
"""

import argparse
import math
from pathlib import Path

import psutil
import torch

import common
import convrot_compile
import prompts
import tiny


def main() -> None:
    parser = common.parser(__doc__, "small_card.mp4")
    add = parser.add_argument
    add("--transformer", type=common.source, metavar="FILE", help="a ComfyUI file, say (default: that of --model)")
    add("--lora", type=lora, action="append", default=[], metavar="FILE[:STRENGTH]", help="may be given several times")
    add("--skip-unfit-adaln", action="store_true", help="leave out LoRA factors made for the other form of the adaLN")
    add("--no-offload", action="store_true", help="keep the whole transformer on the GPU: pruned, on a short clip")
    args = common.parse(parser)
    if args.tiny and not args.transformer:
        args.transformer = tiny.save_comfy_file(Path(args.model))
        args.lora = args.lora or [(tiny.save_lora(Path(args.model, "lora.safetensors")), 0.8)]

    prompt = prompts.embeddings(args)  # int8 and offloaded; with saved --embeddings, not loaded at all
    print_memory("the prompt")

    latents = denoise(args, prompt)
    common.free_memory()
    print_memory("denoising")

    decoders = common.load_pipeline(args.model, ["decode"]).to(common.DEVICE)
    result = decoders(**latents, output_type="pt")
    common.write_video(result.videos[0], result.audio[0], result.sampling_rate, args.output)
    print_memory("decoding")


def denoise(args: argparse.Namespace, prompt: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The transformer lives only as long as this call."""
    transformer = convrot_compile.load(args.transformer or args.model, dtype=common.DTYPE)
    pipe = common.load_pipeline(args.model, ["denoise"], transformer=transformer)

    # A LoRA stays a float branch beside the int8 weights: merged into them, most of it would be rounded away.
    strengths = {}
    for index, (path, strength) in enumerate(args.lora):
        name = f"lora{index}"
        pipe.load_lora_weights(
            str(path.parent), weight_name=path.name, adapter_name=name, ignore_mismatched_sizes=args.skip_unfit_adaln
        )
        if name not in getattr(transformer, "peft_config", {}):  # diffusers only warns
            raise SystemExit(f"{path} has no layer of H3's transformer")
        strengths[name] = strength
    if strengths:
        pipe.set_adapters(list(strengths), list(strengths.values()))

    if args.no_offload:
        transformer.to(common.DEVICE)
    else:
        transformer.enable_group_offload(
            onload_device=common.DEVICE,
            offload_type="block_level",
            num_blocks_per_group=1,
            use_stream=common.DEVICE.type == "cuda",  # the next block is copied while this one runs
            low_cpu_mem_usage=True,  # otherwise a pinned copy of the whole model is made beside the model
        )
    transformer.compile_repeated_blocks(backend="convrot")

    with common.timing(transformer) as seconds:
        latents = pipe(**prompt, **common.request(args), output=["latents", "audio_latents"])
    print(convrot_compile.report(transformer))
    print(common.time_per_step(seconds))
    return latents


def lora(text: str) -> tuple[Path, float]:
    """A colon may also be part of the path, as in C:\\loras."""
    name, strength = (text, "1") if Path(text).expanduser().is_file() or ":" not in text else text.rsplit(":", 1)
    if not (path := Path(name).expanduser()).is_file():
        raise argparse.ArgumentTypeError(f"{text}: no such file")
    if not math.isfinite(float(strength)):
        raise argparse.ArgumentTypeError(f"the strength {strength} is not a number")
    return path, float(strength)


def print_memory(stage: str) -> None:
    line = f"After {stage}: {psutil.Process().memory_info().rss / 2**30:.1f} GiB of RAM still in use"
    if common.DEVICE.type == "cuda":
        line += f"; its peak on the GPU was {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
        torch.cuda.reset_peak_memory_stats()
    print(line)


if __name__ == "__main__":
    main()
