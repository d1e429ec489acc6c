"""Gradients pass through frozen int8 layers."""

import copy

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from support.models import diffusers_inputs, diffusers_model
from support.oracle import error
from workflows.helpers import block_paths, compiled, make_lora, merged, pipeline, run


def _train(model, inputs, target):
    from peft import LoraConfig

    torch.manual_seed(1)
    model.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=block_paths(model)))
    optimizer = torch.optim.Adam([p for p in model.train().parameters() if p.requires_grad], lr=2e-3)
    losses, gradients = [], []
    with torch.enable_grad():
        for _ in range(15):
            optimizer.zero_grad()
            loss = (run(model, inputs) - target).square().mean()
            loss.backward()
            losses.append(loss.item())
            # The first layer's gradient has come back through all the others.
            gradients.append(model.transformer_blocks[0].attn.to_v.lora_B["default"].weight.grad.clone())
            optimizer.step()
    return losses, gradients[0]


def test_the_loss_falls_as_it_does_in_float(graphs, products):
    graphs.compiler = lambda module, inputs, options: aot_eager(module, inputs)
    model, inputs = diffusers_model(), diffusers_inputs()
    target = run(merged(model, (make_lora(model, block_paths(model)), 1.0)), inputs)
    wanted, wanted_gradient = _train(copy.deepcopy(model), inputs, target)
    model.enable_gradient_checkpointing()
    losses, gradient = _train(compiled(model), inputs, target)
    assert products.layers >= 15 * 12
    assert error(gradient, wanted_gradient) < 0.05
    assert losses[-1] < losses[0] / 3
    assert losses == pytest.approx(wanted, rel=0.05)


def test_forgetting_no_grad_is_harmless(graphs, products):
    model, inputs = diffusers_model().requires_grad_(True), diffusers_inputs()
    lora = make_lora(model)
    wanted = run(merged(model, (lora, 1.0)), inputs)
    pipeline(compiled(model)).load_lora_weights(lora)
    with torch.enable_grad():
        assert error(run(model, inputs), wanted) < 0.01
    assert products.layers == 12
