"""Runs an example in fp32 with its rewritten graphs eager, and keeps its video uncompressed beside the file."""

import runpy
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from convrot_compile import backend

if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    import common

    def write_both(frames, audio, sampling_rate, path, write_video=common.write_video):
        save_file({"frames": frames.contiguous(), "audio": audio.contiguous()}, path.with_suffix(".safetensors"))
        write_video(frames, audio, sampling_rate, path)

    backend.hand_over = lambda graph, inputs, options: graph.forward
    common.write_video, common.DTYPE = write_both, torch.float32
    runpy.run_path(sys.argv[0], run_name="__main__")
