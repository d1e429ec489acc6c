"""The error of 8-bit attention against float64, on synthetic inputs and on a pretrained transformer's q, k and v.

    python benchmarks/attention_error.py [--model NAME_OR_FOLDER | --no-model]

On a GPU the "op" column runs the kernels, and comfy-kitchen's int8 attention runs beside it. On a CPU it runs their
PyTorch reference, with fp8 PV. The two columns after it always come from the reference. It exits with an error if a
bound is missed.
"""

import argparse
import pydoc_data.topics
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

from convrot_compile.kernels.attention import reference
from convrot_compile.kernels.attention.operands import HEAD_DIM, HeadTransform, Operands, ValueFormat
from convrot_compile.ops.attention import attention

Inputs = tuple[Tensor, Tensor, Tensor]  # each [rows, heads, 128]
SCALE = HEAD_DIM**-0.5
QUERIES = 128
PLAIN = "fp8 PV, not rotated or centred"


def pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)))[0].transpose(0, 1)


def attend(operands: Operands, like: Tensor) -> Tensor:
    reference.attend(operands, out := torch.empty_like(like))
    return out


def schemes(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    plain, fp8 = HeadTransform(), ValueFormat(torch.float8_e4m3fn)
    found: dict[str, Callable[..., Tensor]] = {
        "op": lambda q, k, v: attention(q[None], k[None], v[None])[0],
        "16-bit PV": lambda q, k, v: attend(reference.prepare(q, k, v, plain, plain, SCALE, ValueFormat()), q),
        PLAIN: lambda q, k, v: attend(reference.quantize(q.float(), k.float(), v, SCALE, fp8), q),
        "bf16": pytorch,
    }
    try:
        import comfy_kitchen
    except ImportError:
        print("comfy-kitchen is not installed")
        return found
    if comfy_kitchen.int8_attention_is_available(device):
        found["comfy-kitchen"] = lambda *inputs: comfy_kitchen.int8_attention(
            *(x.transpose(0, 1)[None].contiguous() for x in inputs)
        )[0].transpose(0, 1)
    else:
        print(f"comfy-kitchen's int8 attention does not run on {device}")
    return found


def gaussian(keys: int) -> Inputs:
    return torch.randn(QUERIES, 2, HEAD_DIM), torch.randn(keys, 2, HEAD_DIM), torch.randn(keys, 2, HEAD_DIM)


def outlier_keys(keys: int) -> Inputs:
    """A shared offset, and three channels 50 times the rest. Small queries keep the scores' spread near 2."""
    q, k, v = gaussian(keys)
    k += 3 * torch.randn(2, HEAD_DIM)
    k[..., [5, 40, 101]] *= 50
    return q / 4, k, v


def shifted_values(keys: int) -> Inputs:
    q, k, v = gaussian(keys)
    return q, k, v + 1


def flat_tail(keys: int) -> Inputs:
    """Every second key has e**-13 of the first one's weight. At 200,000 keys they hold 18% of the total."""
    q, k, v = gaussian(keys)
    q, k = q / 10, k / 10
    q[..., 0], k[..., 0], k[0, :, 0] = 8, 0, 13 / (8 * SCALE)
    k[2::2, :, 0] = -100
    v[1::2] += 3
    v[2::2] -= 3
    return q, k, v


def pretrained(name: str, tokens: int = 2048) -> Iterator[Inputs]:
    """Each layer's q, k and v after rope, on English prose. The last queries see nearly every key, as with no mask."""
    import transformers

    layers = []

    def record(
        module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, scaling: float, **__: object
    ) -> tuple:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        # Narrower heads are padded with zeros, which leaves their scores and their result as they are.
        heads = q[:, :, -QUERIES:] * (scaling / SCALE), k, v
        layers.append(tuple(F.pad(x[0].transpose(0, 1), (0, HEAD_DIM - x.shape[-1])) for x in heads))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling).transpose(1, 2), None

    transformers.AttentionInterface.register("recorded", record)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="recorded")
    text = pydoc_data.topics.topics["types"]
    model(
        transformers.AutoTokenizer.from_pretrained(name)(
            text, return_tensors="pt", max_length=tokens, truncation=True
        ).input_ids
    )
    yield from layers


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a decoder with heads up to 128")
    parser.add_argument("--no-model", dest="model", action="store_const", const=None)
    model = parser.parse_args().model
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    runs = schemes(device)

    def errors(inputs: Inputs) -> dict[str, float]:
        rounded = [x.to(device, torch.bfloat16) for x in inputs]
        want = pytorch(*(x.double() for x in rounded))
        return {name: float((run(*rounded).double() - want).norm() / want.norm()) for name, run in runs.items()}

    torch.manual_seed(0)
    cases = [(gaussian, 4_000), (gaussian, 38_000), (gaussian, 200_000), (outlier_keys, 4_000)]
    cases += [(shifted_values, 4_000), (shifted_values, 200_000), (flat_tail, 200_000)]
    found = {(make, keys): errors(make(keys)) for make, keys in cases}
    rows = [{"input": f"{make.__name__.replace('_', ' ')}, {keys:,} keys"} | row for (make, keys), row in found.items()]
    if model is not None:
        layers = [errors(inputs) for inputs in pretrained(model)]
        for label, reduce in ((f"mean of {len(layers)} layers", torch.mean), ("worst layer", torch.max)):
            row = {name: float(reduce(torch.tensor([layer[name] for layer in layers]))) for name in runs}
            rows.append({"input": f"{model.rpartition('/')[2]}, {label}"} | row)
    print(f"Relative L2 error on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU (reference)'}")
    print(tabulate(rows, headers="keys", floatfmt=".2%", tablefmt="github"))

    bounds = {
        "Gaussian data within 4%": all(row["op"] <= 0.04 for (make, _), row in found.items() if make is gaussian),
        "outlier error halved": found[outlier_keys, 4_000]["op"] <= found[outlier_keys, 4_000][PLAIN] / 2,
        "flat tail kept": found[flat_tail, 200_000]["op"] <= 0.04,
        "no growth with length": found[shifted_values, 200_000]["op"] <= found[shifted_values, 4_000]["op"],
    }
    if missed := [name for name, met in bounds.items() if not met]:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
