"""Kernels, each as a Triton body, a launcher and a torch reference. They know nothing of H3, modules or graphs.

Only `reference`, `rotation` and `operands` import without Triton.
"""
