"""Pipelines, LoRAs and the float models to compare them with."""

import copy

import torch

import convrot_compile
from convrot_compile import checkpoint
from support.checkpoints import FULL, kitchen_quantize, native_state, write
from support.models import DIFFUSERS_LAYERS


def compiled(model, way="blocks", **keywords):
    """Compile by "blocks", "in_place" or with a "wrapper". The result is what the user then calls."""
    if way == "wrapper":
        return torch.compile(model, backend="convrot", **keywords)
    (model.compile_repeated_blocks if way == "blocks" else model.compile)(backend="convrot", **keywords)
    return model


def pipeline(transformer):
    """H3's real pipeline, with only the component that its LoRA methods need."""
    from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3Blocks

    pipe = MiniMaxH3Blocks().get_workflow("t2va").init_pipeline()
    pipe.update_components(transformer=transformer)
    return pipe


def run(model, inputs):
    return torch.cat([output.flatten() for output in model(**inputs)])


def first_step(inputs):
    """A clip's first step has one timestep, and the later ones have two."""
    return inputs | {"timestep": inputs["timestep"][:1].clone(), "timestep_indices": inputs["timestep_indices"] * 0}


def from_file(folder, kind=FULL):
    """A model from an int8 file that comfy-kitchen made."""
    path = write(folder / f"{kind}.safetensors", kitchen_quantize(native_state(kind)))
    return checkpoint.load(path, dtype=torch.float32)


def float_twin(model):
    return convrot_compile.restore_(copy.deepcopy(model))


def eager_twin(model):
    return convrot_compile.quantize_(copy.deepcopy(model))


def block_paths(model, names=DIFFUSERS_LAYERS):
    return [f"transformer_blocks.{i}.{name}" for i in range(len(model.transformer_blocks)) for name in names]


def adaln_paths(model):
    return [*block_paths(model, ["adaln_proj.linear"]), "norm_out.linear"]


def make_lora(model, paths=None, rank=8, size=0.5):
    """Factors in diffusers' layout, for an update `size` times as large as a new Linear's weight."""
    state = {}
    for path in paths or ["token_refiner.refiner_blocks.0.attn.to_v", *block_paths(model)]:
        layer = model.get_submodule(path)
        state[f"transformer.{path}.lora_A.weight"] = torch.randn(rank, layer.in_features) / layer.in_features**0.5
        state[f"transformer.{path}.lora_B.weight"] = torch.randn(layer.out_features, rank) * size / (3 * rank) ** 0.5
    return state


def merged(model, *loras):
    """A copy of a float model with each (lora, strength) added to its weights, without PEFT."""
    model = copy.deepcopy(model)
    for lora, strength in loras:
        for key in [key for key in lora if key.endswith(".lora_A.weight")]:
            weight = model.get_submodule(key.removeprefix("transformer.").removesuffix(".lora_A.weight")).weight
            weight.data += (strength * lora[key.replace("lora_A", "lora_B")] @ lora[key]).to(weight)
    return model


def snapshot(model):
    """All that a refused call must leave as it is."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    layers = {
        name: (type(module), list(getattr(module, "merged_adapters", ())), str(getattr(module, "scaling", None)))
        for name, module in model.named_modules()
    }
    return tensors, layers, list(getattr(model, "peft_config", ()))


def assert_unchanged(model, before):
    tensors, *rest = snapshot(model)
    assert rest == list(before[1:])
    torch.testing.assert_close(tensors, before[0], rtol=0, atol=0)
