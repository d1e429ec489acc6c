"""Whatever other nodes, or a newer ComfyUI, do to a block must still happen with the node."""

import functools
import inspect
import textwrap

import pytest
import torch
import torch.nn.functional as F

from convrot_compile import ConvRotWarning
from support.comfy_hosts import INT8_NOISE, TIES, float_state, quantized_state
from support.oracle import error


@pytest.fixture
def model(host):
    return host.load(quantized_state())


def check(host, model, plain, warning=None, inputs=None, **options):
    """The change is large, and the node has it too. Returns the node's text."""
    want = host.run(model, **options)
    assert error(want, plain) > 3 * TIES
    patched = host.apply(model, **inputs or {})
    if warning is None:
        got = host.run(patched, **options)
    else:
        with pytest.warns(ConvRotWarning) as caught:
            got = host.run(patched, **options)
        assert any(warning in str(each.message) for each in caught), [str(each.message) for each in caught]
    assert error(got, want) < TIES
    return host.text(patched)


def halved(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) / 2

    return wrapper


def replace_block(function):
    return {"patches_replace": {"dit": {("double_block", 1): lambda args, own: function(args, own["original_block"])}}}


def with_segments(change):
    return replace_block(lambda args, block: block(args | {"mod_segments": change(args["mod_segments"])}))


@pytest.mark.parametrize("kind", ["forward", "hook"])
@pytest.mark.parametrize(
    ("name", "products"),
    [("norm1", 8), ("attn", 8), ("attn.qkv_proj", 8), ("attn.out_proj", 8), ("norm2", 8), ("mlp", 7), ("mlp.fc1", 8)],
)
def test_a_patch_or_hook_inside_a_block_runs(host, model, name, products, kind):
    plain, module = host.run(model), host.blocks(model)[0].get_submodule(name)
    if kind == "forward":
        module.forward = halved(module.forward)
    else:
        module.register_forward_hook(lambda _, __, output: output / 2)
    text = check(host, model, plain, f"blocks.0.{name}: not fused: another node has")
    assert f"{products} of 8 block projections ran through convrot, 1 of 2 blocks fully fused" in text


def test_a_patch_on_fc2_runs_exactly_when_comfyui_would_run_it(host, model):
    """ComfyUI calls a float fc2, and goes round an int8 one."""
    floats = host.load(float_state())
    for patcher in (model, floats):
        fc2 = host.blocks(patcher)[0].mlp.fc2
        fc2.forward = halved(fc2.forward)
        with pytest.warns(ConvRotWarning, match="blocks.0.mlp.fc2"):
            assert error(host.run(host.apply(patcher)), host.run(patcher)) < INT8_NOISE


@pytest.mark.parametrize("name", ["DiTBlock", "Attention", "MLP"])
def test_a_patch_on_a_class_runs(host, model, monkeypatch, name):
    plain, cls = host.run(model), getattr(host.h3, name)
    monkeypatch.setattr(cls, "forward", halved(cls.forward))
    text = check(host, model, plain, "not fused: another node has patched it")
    assert f"{8 if name == 'Attention' else 6} of 8 block projections" in text


def test_a_patch_on_a_block_runs_and_is_still_there_afterwards(host, model):
    plain, block = host.run(model), host.blocks(model)[0]
    block.forward = patch = halved(block.forward)
    check(host, model, plain, "blocks.0: not fused")
    assert block.forward is patch


def test_a_patch_that_was_undone_is_no_obstacle(host, model):
    for module in host.blocks(model).modules():
        module.forward = module.forward
    patched = host.apply(model)
    host.run(patched)
    assert "2 of 2 blocks fully fused" in host.text(patched)


@pytest.mark.parametrize("name", ["", "adaln_proj"])
def test_hooks_that_need_no_unfusing_keep_the_block_fused(host, model, name):
    plain = host.run(model)
    host.blocks(model)[0].get_submodule(name).register_forward_pre_hook(lambda _, args: (args[0] / 2, *args[1:]))
    assert "2 of 2 blocks fully fused" in check(host, model, plain)


@pytest.mark.parametrize("attention", ["float", "int8"])
def test_an_attention_override_runs(host, model, attention):
    def override(original, q, k, v, *args, **kwargs):
        return original(q, k.flip(2), v, *args, **kwargs)

    warning = "no int8 attention: another node overrides attention" if attention == "int8" else None
    inputs = {"attention": attention}
    text = check(host, model, host.run(model), warning, inputs, optimized_attention_override=override)
    assert "2 of 2 blocks fully fused" in text


@pytest.mark.parametrize("attention", ["float", "int8"])
def test_a_checkpoints_own_attention_runs(host, model, attention):
    plain, attns = host.run(model), [block.attn for block in host.blocks(model)]
    if not hasattr(attns[0], "comfy_attention"):
        pytest.skip("in this version of ComfyUI a checkpoint cannot name an attention")
    for attn in attns:
        attn.comfy_attention.function = lambda q, k, v, *_, **__: getattr(v, "tensor", v).transpose(1, 2).flatten(2)
    warning = "no int8 attention: the checkpoint names an attention of its own" if attention == "int8" else None
    assert "2 of 2 blocks fully fused" in check(host, model, plain, warning, {"attention": attention})


def test_a_block_replacement_gets_the_fused_block_which_works_in_place(host, model):
    def extrapolate(args, block):
        before = args["img"].clone()
        assert block(args)["img"] is args["img"]
        return {"img": 2 * args["img"] - before}

    assert "2 of 2 blocks fully fused" in check(host, model, host.run(model), **replace_block(extrapolate))


def test_a_replacement_may_pass_a_strided_stream(host, model):
    def strided(args, block):
        return block(args | {"img": (args["img"] / 2).T.contiguous().T})

    assert "2 of 2 blocks fully fused" in check(host, model, host.run(model), **replace_block(strided))


def test_a_skipped_block_is_counted(host, model):
    text = check(host, model, host.run(model), **replace_block(lambda args, _: args))
    assert "4 of 8 block projections ran through convrot, 1 of 2 blocks fully fused, 1 skipped or replaced" in text


def test_a_replacement_may_supply_the_attention(host, model):
    if "attention" not in inspect.signature(host.h3.DiTBlock.forward).parameters:
        pytest.skip("this version of ComfyUI has no such argument")
    attn = host.blocks(model)[1].attn

    def attention(h, **_):
        return attn.out_proj(attn.qkv_proj(h)[:, :256])

    options = replace_block(lambda args, block: block(args | {"attention": attention}))
    text = check(host, model, host.run(model), "blocks.1.attn: not fused: another node supplies it", **options)
    assert "8 of 8 block projections" in text


def test_a_segment_may_have_an_index_for_each_row(host, model):
    """As under a denoise mask."""
    options = with_segments(lambda old: [(start, stop, torch.arange(stop - start) % 6) for start, stop, _ in old])
    assert "2 of 2 blocks fully fused" in check(host, model, host.run(model), **options)


@pytest.mark.parametrize(
    "change", [lambda old: old[:-1], lambda old: [*old, old[-1]], lambda old: [(*each[:2], -1) for each in old]]
)
def test_segments_that_no_index_can_stand_for_run_unfused(host, model, change):
    check(host, model, host.run(model), "blocks.1: not fused: its segments", **with_segments(change))


def test_a_rope_table_need_not_hold_rotations(host, model):
    def shear(args, block):
        return block(args | {"rope_freqs": args["rope_freqs"] * torch.tensor([[2.0, -1.0], [0.5, 0.0]])})

    assert "2 of 2 blocks fully fused" in check(host, model, host.run(model), **replace_block(shear))


def update_comfyui(host, monkeypatch, owner, body):
    """Give a class a new forward that ComfyUI's H3 module seems to have defined. `old` is the former one."""
    cls, scope = getattr(host.h3, owner), {}
    monkeypatch.setattr(host.h3, "old", cls.forward, raising=False)
    exec(textwrap.dedent(body), vars(host.h3), scope)
    monkeypatch.setattr(cls, "forward", scope["forward"])


CHANGES = {
    "another activation": ("MLP", "def forward(self, x): return old(self, x).tanh()", "its result differs by"),
    "another attention": (
        "Attention",
        "def forward(self, x, **kwargs): return old(self, x.roll(1, 0), **kwargs)",
        "its result differs by",
    ),
    "other arguments": (
        "DiTBlock",
        "def forward(self, x, *args, **kwargs): return old(self, x * 2, *args, **kwargs)",
        "its arguments are x, args, kwargs",
    ),
    "a size that the miniature lacks": (
        "MLP",
        "def forward(self, x): return old(self, x) * x[:, 200, None]",
        "a small copy of it failed with IndexError",
    ),
}


@pytest.mark.parametrize(("owner", "body", "reason"), CHANGES.values(), ids=CHANGES)
def test_a_changed_block_is_noticed_and_runs_its_own_code(host, model, monkeypatch, owner, body, reason):
    plain = host.run(model)
    host.run(host.apply(model))  # the verdict on the old code must not carry over
    update_comfyui(host, monkeypatch, owner, body)
    check(host, model, plain, f"not the one that this version of the node knows ({reason}")


def test_a_change_far_below_int8_noise_is_noticed(host, model, monkeypatch):
    gate = host.h3._mod_gate
    monkeypatch.setattr(host.h3, "_mod_gate", lambda x, table, *args: gate(x, table * 1.001, *args))
    with pytest.warns(ConvRotWarning) as caught:
        host.run(host.apply(model))
    assert any("its result differs by 0." in str(each.message) for each in caught)


def test_an_option_that_only_a_newer_block_reads_is_honoured(host, model, monkeypatch):
    plain = host.run(model)
    body = """
    def forward(self, x, rope_freqs, transformer_options):
        return old(self, x, rope_freqs, transformer_options) * transformer_options.get("boost", 1)
    """
    update_comfyui(host, monkeypatch, "Attention", body)
    check(host, model, plain, "it reads boost from transformer_options", boost=3)
    patched = host.apply(model)
    host.run(patched)
    assert "2 of 2 blocks fully fused" in host.text(patched)


def test_a_linear_of_another_nodes_class_is_left_alone(host, model):
    plain, layer = host.run(model), host.blocks(model)[0].mlp.fc1

    class Foreign(type(layer)):
        def forward_comfy_cast_weights(self, x, *args, **kwargs):
            return F.linear(x, self.weight.dequantize()) / 2

    layer.__class__ = Foreign
    want = host.run(model)
    with pytest.warns(ConvRotWarning, match="blocks.0.mlp.fc1: left to ComfyUI: its Foreign class"):
        patched = host.apply(model)
    assert error(host.run(patched), want) < TIES < error(want, plain)


def test_checking_the_block_leaves_the_random_state_alone(host, model, monkeypatch):
    monkeypatch.setattr(host.h3, "unseen", lambda: None, raising=False)  # so that no earlier verdict applies
    patched, state = host.apply(model), torch.get_rng_state()
    host.run(patched)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_block_that_a_compile_node_has_wrapped_still_runs_fused(host, model):
    want, graphs = host.run(model), []
    blocks = host.blocks(model)
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    patched = host.apply(model)
    for _ in range(2):
        assert error(host.run(patched), want) < TIES
    assert "2 of 2 blocks fully fused" in host.text(patched)
    assert not graphs
