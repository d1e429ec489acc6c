"""Peak memory of `convert` and `load`, and the time of `load`, on synthetic checkpoints of H3's real width.

    python benchmarks/checkpoint_memory.py [--depths 1 10] [--folder DIR]

Each measurement runs in a process of its own. Memory is that process's peak resident set (Linux's VmHWM): an upper
bound on its private memory, since it counts the pages of shared libraries too. The default depths need 20 GB of disk.
Exits with 1 if a target is missed.
"""

import argparse
import gc
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

from convrot_compile import h3
from convrot_compile.checkpoint import load
from convrot_compile.checkpoint.conversion import convert
from convrot_compile.checkpoint.lazy import Computed
from convrot_compile.checkpoint.saving import comfy_parameters, write
from convrot_compile.hosts.pruned import pruned_modules

GIB = 2**30
MEMORY_LIMIT = 4 * GIB
GROWTH_LIMIT = 0.25 * GIB  # a third of one block in bf16
TIME_LIMIT = 1.5
REPEATS = 2


def noise(shape, dtype):
    """Random rows, repeated: making gigabytes of random numbers would take longer than what is measured."""
    rows = (torch.randn(min(shape[0], 251), *shape[1:]) / shape[-1] ** 0.5).to(dtype)
    return Computed(shape, dtype, lambda: rows[torch.arange(shape[0]) % len(rows)])


def make_checkpoint(path, blocks, pruned):
    from diffusers import MiniMaxH3Transformer3DModel

    with torch.device("meta"):
        model = MiniMaxH3Transformer3DModel(num_layers=blocks)
    for name, module in pruned_modules(model, 1025, 8).items() if pruned else ():
        model.set_submodule(name, module)
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    parameters = {key: noise(shape, torch.bfloat16) for key, shape in shapes.items()}
    if not path.exists():
        write(path, comfy_parameters(parameters, {}), {}, {}, force=False)
    return shapes


def make_lora(path, shapes):
    factors = {}
    for key, shape in shapes.items():
        if key.startswith("transformer_blocks") and len(shape) == 2:
            factors[key.replace("weight", "lora_A.weight")] = noise((16, shape[1]), torch.bfloat16)
            factors[key.replace("weight", "lora_B.weight")] = noise((shape[0], 16), torch.bfloat16)
    write(path, factors, {}, {}, force=True)


def peak():
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def measure_convert(source, destination, **options):
    convert(source, destination, force=True, **options)
    return {"peak": peak(), "result": 0}


def measure_load(source):
    result = sum(parameter.nbytes for parameter in load(source).parameters())
    return {"peak": peak(), "result": result}


def measure_time(source):
    """The best of a few turns each, with the file in the page cache, where a slow disk hides nothing."""
    from safetensors.torch import load_file

    readers = {
        # load_file only maps the file. The copy is what reads it.
        "safetensors": lambda: {key: tensor.clone() for key, tensor in load_file(source).items()},
        "load": lambda: load(source),
    }
    times = {name: [] for name in readers}
    for _ in range(1 + REPEATS):  # the first turn warms the cache and the imports
        for name, read in readers.items():
            gc.collect()
            start = time.perf_counter()
            result = read()
            times[name].append(time.perf_counter() - start)
            del result
    return {name: min(turns[1:]) for name, turns in times.items()}


MEASURES = {function.__name__: function for function in (measure_convert, measure_load, measure_time)}


def in_new_process(function, *args, **kwargs):
    call = json.dumps([function.__name__, args, kwargs], default=str)
    done = subprocess.run([sys.executable, __file__, "--call", call], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    print(call, done.stdout.splitlines()[-1], file=sys.stderr, flush=True)  # a run is long: show how far it is
    return json.loads(done.stdout.splitlines()[-1])


def run(sources, scratch, depths):
    int8, other = scratch / "int8.safetensors", scratch / "other.safetensors"
    memory, times = {}, {}
    for blocks in depths:
        source = sources / f"pruned-{blocks}.safetensors"
        make_checkpoint(source, blocks, pruned=True)
        memory["convert", blocks] = in_new_process(measure_convert, source, int8)
        memory["load bf16", blocks] = in_new_process(measure_load, source)
        memory["load int8", blocks] = in_new_process(measure_load, int8)
        times[blocks] = {"size": int8.stat().st_size, **in_new_process(measure_time, int8)}

    # H3's largest layer is the full form's adaLN, and merging a LoRA into it is the most that convert ever holds.
    source = sources / "full-1.safetensors"
    make_lora(other, make_checkpoint(source, 1, pruned=False))
    loras = [(other, 1.0)]
    memory["convert --lora, full adaLN", 1] = in_new_process(measure_convert, source, int8, loras=loras)
    memory["convert --dequantize --prune-adaln, full adaLN", 1] = in_new_process(
        measure_convert, int8, other, dequantize=True, prune_adaln=True
    )
    return memory, times


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 10], help="numbers of blocks")
    parser.add_argument("--folder", type=Path, help="keep the synthetic bf16 checkpoints here, for the next run")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.call:
        name, positional, keywords = json.loads(args.call)
        print(json.dumps(MEASURES[name](*positional, **keywords)))
        return 0

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        memory, times = run(args.folder or Path(scratch), Path(scratch), sorted(args.depths))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, hidden size {h3.HIDDEN_SIZE}\n")
    rows = [(*key, m["peak"] / GIB, m["result"] / GIB, (m["peak"] - m["result"]) / GIB) for key, m in memory.items()]
    print(tabulate(rows, ["", "blocks", "peak GiB", "result GiB", "beyond the result"], floatfmt=".2f"), end="\n\n")
    rows = [(n, t["size"] / 1e9, t["safetensors"], t["load"], t["load"] / t["safetensors"]) for n, t in times.items()]
    print(tabulate(rows, ["blocks", "file GB", "safetensors s", "load s", "ratio"], floatfmt=".2f"), end="\n\n")

    growth = memory["convert", max(args.depths)]["peak"] - memory["convert", min(args.depths)]["peak"]
    targets = {
        "at most 4 GiB beyond the result": all(m["peak"] - m["result"] < MEMORY_LIMIT for m in memory.values()),
        "convert does not grow with depth": growth < GROWTH_LIMIT,
        "load within 1.5 times safetensors": all(t["load"] <= TIME_LIMIT * t["safetensors"] for t in times.values()),
    }
    print(tabulate([(name, "met" if met else "MISSED") for name, met in targets.items()], tablefmt="plain"))
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
