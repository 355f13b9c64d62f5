"""Run as a script, because Triton reads TRITON_INTERPRET when a kernel is defined."""

import contextlib
import importlib.util
import io
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

# By its file, so that the script need not import transformers.
sys.modules["modules.model.rectangles"] = SimpleNamespace(Weighing=None)
spec = importlib.util.spec_from_file_location(
    "kernel", Path(__file__).parents[2] / "modules/samplers/local/triton_attention.py"
)
kernel = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernel)


TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The interpreter's products are wrong in bfloat16.
ONLY_ON_A_CARD = [
    (torch.bfloat16, 16, 2, (128, 128), None, None, None),
    (torch.bfloat16, 16, 8, (128, 128), None, None, None),
    (torch.bfloat16, 3, 1, (24, 40), 70, 1.5, torch.tensor([-1.0, 0.0, 2.0])),
    (torch.bfloat16, 8, 1, (512, 512), None, None, None),
]


def compare(device, more_cases=()):
    torch.set_default_device(device)
    torch.manual_seed(0)
    kernel.PROGRAMS = 24
    for dtype, heads, key_heads, widths, window, cap, sinks in [
        (torch.float32, 4, 2, (16, 16), None, None, None),
        (torch.float32, 3, 1, (24, 40), 70, 1.5, torch.randn(3)),
        (torch.float16, 2, 2, (128, 128), 1, None, None),
        (torch.float16, 8, 1, (128, 128), None, None, None),
        *more_cases,
    ]:
        sinks = None if sinks is None else sinks.to(device)
        lengths, table = [1, 64, 333], torch.randperm(1200).view(3, 400)
        keys, values = (torch.randn(key_heads, 1201, width).to(dtype).transpose(0, 1) for width in widths)
        for row, length in enumerate(lengths):
            keys[table[row, length:]] = values[table[row, length:]] = torch.nan
        query, how = (
            torch.randn(3, heads, widths[0]).to(dtype),
            SimpleNamespace(window=window, cap=cap, sinks=sinks),
        )
        output = kernel.attend_in_pool(
            query, keys, values, table[:, :350], torch.tensor(lengths) - 1, 0.3, how
        )
        for row, length in enumerate(lengths):
            slots = table[row, max(0, length - (window or length)) : length]
            for head in range(heads):
                own = head * key_heads // heads
                scores = 0.3 * keys[slots, own].double() @ query[row, head].double()
                weights = (cap * (scores / cap).tanh() if cap else scores).exp()
                expected = weights @ values[slots, own].double()
                expected /= weights.sum() + (0 if sinks is None else sinks[head].exp())
                torch.testing.assert_close(
                    output[row, head].double(), expected, atol=TOLERANCES[dtype], rtol=0
                )


def compile_for(capability, dtype, width, sharing):
    """Prints the bytes that a thread spills from its registers."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    torch.cuda.get_device_capability = lambda _: divmod(capability, 10)
    triton.knobs.nvidia.dump_ptxas_log = True
    own_dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
    blocks = kernel.block_sizes(
        sharing, width, width, kernel.uses_tensor_cores(torch.device("cuda"), own_dtype)
    )
    constants = {"SHARING": sharing, "KEY_WIDTH": width, "VALUE_WIDTH": width, "CAPPED": True, **blocks}
    constants |= {"SPLITS": 4, "HAS_SINKS": True}
    types = {
        **dict.fromkeys(("queries", "keys", "values", "sinks", "outputs"), f"*{dtype}"),
        **dict.fromkeys(("parts", "tops", "totals"), "*fp32"),
        **dict.fromkeys(("table", "positions"), "*i64"),
        **dict.fromkeys(("slots_per_head", "table_stride", "window"), "i32"),
        **dict.fromkeys(("scale", "cap"), "fp32"),
    }
    log = io.StringIO()
    for function, warps in ((kernel._attend_to_split, blocks["num_warps"]), (kernel._join_splits, 4)):
        signature = {name: types.get(name, "constexpr") for name in function.arg_names}
        own = {name: constants[name] for name in signature if name in constants}
        # As at a launch, where Triton sees that torch's tensors are aligned.
        aligned = {
            (i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if "*" in kind
        }
        source, target = ASTSource(function, signature, own, aligned), GPUTarget("cuda", capability, 32)
        with contextlib.redirect_stdout(log):
            compiled = triton.compile(source, target=target, options={"num_warps": warps})
        assert compiled.asm["cubin"] and compiled.metadata.shared <= 64 * 1024  # a T4's shared memory
    print(max(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue()))))


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        compare("cpu")
    elif sys.argv[1] == "card":
        compare("cuda", ONLY_ON_A_CARD)
    else:
        compile_for(int(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
