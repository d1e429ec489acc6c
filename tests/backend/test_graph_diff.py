"""From the graphs before and after: exactly which layers were rewritten, in every compile style and both namings."""

import copy

import pytest
import torch
from torch import nn

import convrot_compile
from support import models
from support.graphs import parameter_paths
from support.oracle import error

FUSED_LAYERS = ("attn.to_qkv", *models.DIFFUSERS_LAYERS[3:])


def build(naming, blocks):
    """(model, inputs, name of its block list, the layers of a block that run)"""
    inputs = models.diffusers_inputs()
    if naming in ("diffusers", "fused"):
        model = models.diffusers_model(blocks)
        if naming == "fused":
            model.fuse_qkv_projections()
        layers = FUSED_LAYERS if naming == "fused" else models.DIFFUSERS_LAYERS
        return model.requires_grad_(False), inputs, "transformer_blocks", layers
    kind = {"native": "MiniMaxH3DiT", "comfy": "MiniMaxH3DiTComfy"}[naming]
    return models.native_model(blocks, kind), models.native_inputs(inputs), "blocks", models.NATIVE_LAYERS


def compile_as(style, model, stack, **settings):
    blocks = getattr(model, stack)
    settings = {"backend": "convrot", "fullgraph": stack != "blocks"} | settings
    if style == "whole":
        return torch.compile(model, **settings)
    if style == "in place":
        model.compile(**settings)
    elif style == "repeated":
        model.compile_repeated_blocks(**settings)
    elif style == "wrapped blocks":
        for i, block in enumerate(blocks):
            blocks[i] = torch.compile(block, **settings)
    elif style == "forwards":
        for block in blocks:
            block.forward = torch.compile(block.forward, **settings)
    return model


def paths_in(snapshots, field, paths):
    return {paths[key] for snapshot in snapshots for key in getattr(snapshot, field) if key in paths}


@pytest.mark.parametrize(
    ("naming", "style"),
    [
        *(("diffusers", style) for style in ("whole", "in place", "repeated", "wrapped blocks", "forwards")),
        ("fused", "whole"),
        ("fused", "repeated"),
        ("native", "whole"),  # diffsynth's own forward breaks the graph
        ("native", "wrapped blocks"),
        ("comfy", "forwards"),
    ],
)
def test_exactly_the_block_layers_are_rewritten(graphs, naming, style):
    model, inputs, stack, layers = build(naming, 2)
    original = copy.deepcopy(model)
    before = parameter_paths(model)
    expected = convrot_compile.quantize_(copy.deepcopy(model))(**inputs)

    got = compile_as(style, model, stack)(**inputs)

    after = parameter_paths(model)
    traced_blocks = (0, 1) if style in ("whole", "in place") else (0,)  # one block's graph serves both
    targets = {f"{stack}.{i}.{layer}" for i in traced_blocks for layer in layers}
    assert paths_in(graphs.rewritten, "codes", after) == targets
    float_before = paths_in(graphs.traced, "float_weights", before)
    float_after = paths_in(graphs.rewritten, "float_weights", after)
    assert float_before - float_after <= targets
    assert not float_after & targets
    assert f"{stack}.0.adaln_proj.linear" in float_after
    assert any("token_refiner" in path for path in float_after) == (style in ("whole", "in place", "repeated"))
    if style in ("whole", "wrapped blocks", "forwards") and (naming, style) != ("native", "whole"):
        assert float_before - float_after == targets  # the first graph had them as float `linear` nodes

    quantized = {layer.path for layer in convrot_compile.report(model).layers if layer.rewritten}
    unused = models.DIFFUSERS_LAYERS[:3] if naming == "fused" else ()
    assert quantized == {f"{stack}.{i}.{layer}" for i in (0, 1) for layer in (*layers, *unused)}
    untouched = {name.replace("._orig_mod", ""): value for name, value in model.state_dict().items()}
    for name, value in original.state_dict().items():
        assert name.rpartition(".")[0] in quantized or torch.equal(untouched[name], value), name
    for ours, eager, exact in zip(got, expected, original(**inputs), strict=True):
        assert error(ours, eager) < error(eager, exact) / 2  # each block used its own weights
        assert 1e-5 < error(ours, exact) < 5e-3


def test_full_depth_has_300_layers_or_200():
    for model, count in ((models.diffusers_model(50, ffn_dim=256), 300), (models.native_model(50), 200)):
        assert (
            sum(layer.rewritten for layer in convrot_compile.report(convrot_compile.quantize_(model)).layers) == count
        )


@pytest.mark.parametrize("style", ["repeated", "wrapped blocks"])
def test_compilations_do_not_grow_with_the_blocks(graphs, style):
    model, inputs, stack, _ = build("diffusers", 12)  # more than Dynamo's recompile limit
    compile_as(style, model, stack)(**inputs)
    assert [bool(graph.ours) for graph in graphs.rewritten] == ([False, True] if style == "repeated" else [True])


@pytest.mark.parametrize(("naming", "style"), [("diffusers", "whole"), ("fused", "repeated"), ("native", "forwards")])
def test_a_new_clip_length_compiles_nothing(graphs, naming, style):
    model, inputs, stack, _ = build(naming, 1)
    compiled = compile_as(style, model, stack, dynamic=True)
    compiled(**inputs)
    assert graphs.last.ours.count("norm_rope_") == 2  # symbolic sizes stop no fusion
    assert "mlp" in graphs.last.ours
    longer = models.diffusers_inputs(video_rows=61, text_rows=9, audio_rows=10)
    longer = models.native_inputs(longer) if naming == "native" else longer
    with torch.compiler.set_stance("fail_on_recompile"):
        got = compiled(**longer)[0]
    with torch.compiler.set_stance("force_eager"):
        assert error(got, model(**longer)[0]) < 1e-4


@pytest.mark.parametrize("style", ["whole", "repeated"])
def test_a_second_model_is_converted_too(graphs, style):
    for _ in range(2):
        model, inputs, stack, _ = build("diffusers", 1)
        compile_as(style, model, stack)(**inputs)
        assert sum(layer.rewritten for layer in convrot_compile.report(model).layers) == 6


def test_models_are_converted_beyond_dynamos_default_limit(graphs):
    for count in range(1, 11):
        model = nn.Sequential(nn.Linear(256, 8)).eval()
        torch.compile(model, backend="convrot", options={"include": "*"})(torch.ones(2, 256))
        assert convrot_compile.report(model).layers[0].rewritten
        assert torch._dynamo.config.recompile_limit == (8 if count < 8 else 64)  # left alone until it would bite


def test_a_float_block_compiled_first_does_not_hide_later_ones(graphs):
    first, inputs, stack, layers = build("diffusers", 2)
    options = {"exclude": ["transformer_blocks.0.*"]}
    compile_as("repeated", first, stack, options=options)(**inputs)
    assert paths_in(graphs.rewritten, "codes", parameter_paths(first)) == {f"{stack}.1.{layer}" for layer in layers}

    lone = models.diffusers_block()  # has no number, so the pattern does not exclude it; its class is block 0's
    with pytest.warns(convrot_compile.ConvRotWarning, match="matches no layer"):
        torch.compile(lone, backend="convrot", fullgraph=True, options=options)(*models.diffusers_block_inputs(37))
    assert sum(layer.rewritten for layer in convrot_compile.report(lone).layers) == 6


def test_a_refiner_mlp_compiled_first_does_not_hide_a_second_model(graphs):
    for _ in range(2):
        model = models.diffusers_model(1)
        for block in (*model.token_refiner.refiner_blocks, *model.transformer_blocks):
            block.ff.compile(backend="convrot")
        model(**models.diffusers_inputs(text_rows=2, audio_rows=0, video_rows=0))  # equal shapes in both
        rewritten = {layer.path for layer in convrot_compile.report(model).layers if layer.rewritten}
        assert rewritten == {"transformer_blocks.0.ff.net.0.proj", "transformer_blocks.0.ff.net.2"}


def test_only_what_was_compiled_with_this_backend_is_converted(graphs):
    model = models.diffusers_model(4)
    model.transformer_blocks[0].compile(backend="eager")
    model.transformer_blocks[1].compile(backend="convrot")
    model.transformer_blocks[2].compile(backend="convrot", options={"group_size": 64})
    model(**models.diffusers_inputs())
    assert [getattr(block.attn.to_q, "group_size", None) for block in model.transformer_blocks] == [None, 256, 64, None]


def test_wrappers_kept_outside_the_model_convert_together(graphs):
    model = models.diffusers_model(3)
    wrappers = [torch.compile(block, backend="convrot") for block in model.transformer_blocks]
    inputs = models.diffusers_block_inputs()
    for wrapper in wrappers:
        wrapper(*inputs)
    assert len(graphs.rewritten) == 1


def test_h3_is_found_inside_another_module_and_a_vae_decoder_is_not(graphs):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.denoiser = models.diffusers_model(1)
            self.transformer_blocks = nn.ModuleList([copy.deepcopy(self.denoiser.token_refiner.refiner_blocks[0])])

        def forward(self, inputs):
            return self.transformer_blocks[0](self.denoiser(**inputs)[0].repeat(1, 1, 3)[..., :256])

    holder = Holder()
    torch.compile(holder, backend="convrot", fullgraph=True)(models.diffusers_inputs())
    expected = {f"denoiser.transformer_blocks.0.{layer}" for layer in models.DIFFUSERS_LAYERS}
    assert paths_in(graphs.rewritten, "codes", parameter_paths(holder)) == expected


def test_a_compiled_function_converts_the_model_that_it_calls(graphs):
    model = models.diffusers_model(2)
    torch.compile(lambda inputs: model(**inputs), backend="convrot")(models.diffusers_inputs())
    assert len(graphs.last.codes) == 12
