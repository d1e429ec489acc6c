import pytest
import torch


@pytest.fixture
def fp8_device(device, monkeypatch):
    """`device`, where fp8 works. Triton's interpreter drops the carry when it rounds, so torch converts for it."""
    if device.type == "cuda":
        from convrot_compile.ops import attention_trials

        if attention_trials.value_format(attention_trials.family(device)).fp8 != torch.float8_e4m3fn:
            pytest.skip("needs a GPU with OCP fp8")
        return device
    import triton.language as tl
    from triton.runtime import interpreter

    types = {tl.float32: torch.float32, tl.float16: torch.float16, tl.float8e4nv: torch.float8_e4m3fn}
    types[tl.bfloat16] = torch.bfloat16

    def convert(values, source, target, _rounding):
        converted = torch.from_numpy(values.copy(order="C")).view(types[source]).to(types[target])
        return converted.view({1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[converted.itemsize]).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    return device
