"""A stand-in for the few parts of ComfyUI that the node touches, on real comfy-kitchen tensors and kernels.

It has ComfyUI's names and its way of spelling the block, and is stricter about borrowed weights. The tests run
against it, or against ComfyUI itself if COMFYUI_PATH names a checkout.
"""
