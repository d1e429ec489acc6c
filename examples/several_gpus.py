"""One clip on several GPUs, with diffusers' context parallelism: each GPU has all the weights and a share of the rows.

    torchrun --nproc-per-node 2 examples/several_gpus.py       # tiny random weights: runs anywhere, makes noise
    torchrun --nproc-per-node 4 examples/several_gpus.py --model MiniMaxAI/MiniMax-H3 --prompt "..."

The result is that of one GPU, up to rounding. Each card holds 47 GB of weights, or 21 GB with a pruned --transformer.
"""

import argparse
import datetime
import os

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig

import common
import convrot_compile
import prompts


def main() -> None:
    parser = common.parser(__doc__, "several_gpus.mp4")
    parser.add_argument("--transformer", type=common.source, metavar="FILE", help="default: that of --model")
    args = common.parse(parser)
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")
    on_gpus = common.DEVICE.type == "cuda"
    if on_gpus:
        torch.cuda.set_device(common.DEVICE)
    else:
        allow_cpu_ranks()
    # The others wait while the first rank encodes the prompt, which may begin with a download of 67 GB.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "cpu:gloo", timeout=datetime.timedelta(hours=12))
    leader = dist.get_rank() == 0

    shared = [{name: tensor.cpu() for name, tensor in prompts.embeddings(args).items()} if leader else None]
    dist.broadcast_object_list(shared, device=torch.device("cpu"))
    prompt = shared[0] | {"prompt_embeds": shared[0]["prompt_embeds"].to(common.DEVICE)}

    latents = denoise(args, prompt, leader)  # every rank ends up with all of them
    dist.barrier()
    dist.destroy_process_group()

    if leader:
        common.free_memory()
        decoders = common.load_pipeline(args.model, ["decode"]).to(common.DEVICE)
        result = decoders(**latents, output_type="pt")
        common.write_video(result.videos[0], result.audio[0], result.sampling_rate, args.output)


def denoise(args: argparse.Namespace, prompt: dict[str, torch.Tensor], leader: bool) -> dict[str, torch.Tensor]:
    # Quantized on its way to the GPU: a bf16 copy for each rank would not fit in RAM.
    transformer = convrot_compile.load(args.transformer or args.model, common.DEVICE, dtype=common.DTYPE)
    pipe = common.load_pipeline(args.model, ["denoise"], transformer=transformer)
    pipe.set_progress_bar_config(disable=not leader)

    ranks = dist.get_world_size()
    mesh = dist.init_device_mesh(common.DEVICE.type, (1, ranks), mesh_dim_names=("ring", "ulysses"))
    # The prompt adds its own length to the rows, so they rarely divide by the ranks: hence `ulysses_anything`.
    config = ContextParallelConfig(ulysses_degree=ranks, ulysses_anything=True, mesh=mesh)
    transformer.enable_parallelism(config=config)
    transformer.compile_repeated_blocks(backend="convrot")

    with common.timing(transformer) as seconds:
        latents = pipe(**prompt, **common.request(args), output=["latents", "audio_latents"])  # one seed for all
    if leader:
        print(convrot_compile.report(transformer))
        print(f"{common.time_per_step(seconds)} on {ranks} ranks")
    return latents


def allow_cpu_ranks() -> None:
    """For a trial without GPUs. diffusers divides by their number, and gathers unequal parts, which gloo cannot."""

    def all_gather(parts: list[torch.Tensor], mine: torch.Tensor, group: dist.ProcessGroup | None = None) -> None:
        parts[dist.get_rank(group)].copy_(mine)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)

    torch.accelerator.device_count = lambda: 1
    dist.all_gather = all_gather


if __name__ == "__main__":
    main()
