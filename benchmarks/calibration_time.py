"""How long `calibrate` takes to solve one full-size H3 block, and so the whole model. The target is 30 minutes.

    python benchmarks/calibration_time.py --bits 8 4

The weights and inputs are random, which changes none of the solver's work. The user's own generations come on top.
Without a GPU, --shrink 4 divides every size by 4; that only shows that the script runs.
"""

import argparse
import sys
import time

import torch
from torch import nn

import convrot_compile
from convrot_compile import h3

TARGET_MINUTES = 30


def timed_block(bits: int, shrink: int, device: torch.device) -> float:
    """Seconds from the end of `run` to the end of `calibrate`, with the weights on the CPU as when offloaded."""
    hidden, inner, ffn = h3.HIDDEN_SIZE // shrink, h3.HEADS * h3.HEAD_DIM // shrink, h3.FFN_DIM // shrink
    shapes = {"qkv": (hidden, 3 * inner), "out": (inner, hidden), "fc1": (hidden, 2 * ffn), "fc2": (ffn, hidden)}
    like = {"device": device, "dtype": torch.bfloat16 if device.type == "cuda" else torch.float32}
    block = nn.ModuleDict({name: nn.Linear(*shape, bias=False, **like) for name, shape in shapes.items()})
    start = 0.0

    def run() -> None:
        nonlocal start
        for layer in block.values():
            layer(torch.randn(8192 // shrink, layer.in_features, **like))
        block.cpu()  # which also waits for the GPU
        start = time.perf_counter()

    sizes = {"group_size": 256 if shrink == 1 else 16, "sample_rows": 4096 // shrink}
    convrot_compile.calibrate(block, run, include="*", bits=bits, **sizes)
    return time.perf_counter() - start  # the codes are back on the CPU, so the GPU is done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", type=int, nargs="+", choices=(8, 6, 4), default=[8, 4])
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4, 8), default=1)
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device, met = torch.device("cuda" if on_gpu else "cpu"), True
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}")
    for bits in args.bits:
        if on_gpu:
            timed_block(bits, 8, device)  # loads cuBLAS and cuSOLVER
            torch.cuda.reset_peak_memory_stats()
        seconds = timed_block(bits, args.shrink, device)
        line = f"{bits} bits: {seconds:.1f} s for a block at 1/{args.shrink} size"
        if args.shrink == 1:
            minutes = seconds * h3.BLOCKS / 60
            line = f"{bits} bits: {seconds:.1f} s a block, {minutes:.1f} min for {h3.BLOCKS}"
            if on_gpu:
                met &= minutes < TARGET_MINUTES
                line += f" ({'met' if minutes < TARGET_MINUTES else 'MISSED'})"
                line += f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB of GPU memory at most"
        print(line, flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
