"""One diffusers block on two CPU ranks with Ulysses context parallelism: each attends with half of the heads."""

import multiprocessing
import sys

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig

from convrot_compile.passes.matcher import example
from support import models
from support.graphs import Recorder
from support.oracle import error


@torch.no_grad()
def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    block, (x, temb, indices, (cos, sin)) = models.diffusers_block(), models.diffusers_block_inputs(48)
    block.attn.to_out[0].weight.mul_(8)
    want = block(x, temb, indices, (cos, sin))

    config = ParallelConfig(context_parallel_config=ContextParallelConfig(ulysses_degree=2))
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    config.setup(rank, 2, torch.device("cpu"), mesh=mesh)
    block.attn.processor._parallel_config = config
    graphs, rows = Recorder(pytest.MonkeyPatch()), slice(24 * rank, 24 * rank + 24)
    run = torch.compile(block, backend="convrot", options={"attention": "int8"})
    got = run(x[:, rows], temb, indices[rows], (cos[rows], sin[rows]))

    assert error(got - x[:, rows], (want - x)[:, rows]) < 0.06
    (shape,) = (
        example(named["k"]).shape for graph in graphs.rewritten for name, named in graph.ops if name == "attention"
    )
    print(f"int8 attention on {shape[2]} head of {shape[1]} rows", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking shares the imports, which take longer than the test.
    other = multiprocessing.get_context("fork").Process(target=main, args=(1, sys.argv[1]), daemon=True)
    other.start()
    main(0, sys.argv[1])
    other.join()
    sys.exit(other.exitcode)
