"""Rotated int8 inference for MiniMax-H3: `torch.compile(model, backend="convrot")`."""
