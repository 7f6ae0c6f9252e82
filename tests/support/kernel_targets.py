"""Compiles every kernel of a Llama-3-8B and a GPT-2 step for three GPUs, and reads the compiler's output.

On sm_90 each tile that tuning may choose is checked: nothing spills, and large tensors load 128 bits at once.
"""

import contextlib
import io
import re
import sys

import torch
import transformers as hf
import triton

import shardwright as sw
from shardwright.api.reporting.kernels import typical_launch

TARGETS = ("sm_80", "sm_90", "gfx942")
LARGE_BYTES = 1 << 20
SPLIT = {"dp": 4, "tp": 2}, [sw.FSDP("dp"), sw.TensorParallel("tp", sequence=True)]


def llama(layers=32):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    return hf.LlamaConfig(**sizes, **heads, num_hidden_layers=layers, max_position_embeddings=8192), (2, 4096)


def gpt2(layers=12):
    return hf.GPT2Config(n_layer=layers), (8, 1024)


def step_of(config, shape, mesh=None, plan=()):
    """The report of a training step in bf16."""
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.zeros(shape, dtype=torch.int64)
    batch = {"input_ids": ids, "labels": ids}
    return sw.explain(model, mesh, plan, example_inputs=batch, kernels="triton", outputs="loss")


def compiled_with_usage(launchable, call, tile):
    """With a thread's registers and spills. The stack's size would not do: `sin` may keep a table there."""
    knobs = triton.knobs
    with knobs.nvidia.scope(), knobs.compilation.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
        knobs.nvidia.dump_ptxas_log = knobs.compilation.always_compile = True
        compiled = launchable.compile("sm_90", call, tile)
    spills, registers = re.search(r"(\d+) bytes spill stores.*Used (\d+) reg", log.getvalue(), re.S).groups()
    return compiled, int(registers), int(spills)


def load_widths(compiled, source):
    """By pointer, the bits of each of its loads. PTX gives the source line of each instruction."""
    lines, widths, pointer, is_inline = source.split("\n"), {}, None, False
    for instruction in compiled.asm["ptx"].split("\n"):
        if "inline asm" in instruction:
            # Inside it, the lines are counted on from the true one.
            is_inline = "begin" in instruction
        elif not is_inline and (place := re.match(r"\s*\.loc\s+(\d+) (\d+)", instruction)):
            pointer = re.search(r"tl\.load\((\w+)", lines[int(place[2]) - 1]) if place[1] == "1" else None
        elif pointer and (load := re.search(r"ld\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", instruction)):
            widths.setdefault(pointer[1], set()).add(int(load[1] or 1) * int(load[2]))
        elif pointer and (copy := re.search(r"cp\.async\.c[ag]\.shared\.global.*\], (0x\w+)", instruction)):
            widths.setdefault(pointer[1], set()).add(8 * int(copy[1], 16))
    return widths


def check_on_sm_90(kernel, tile_count=None):
    """Returns the most registers that a tile takes."""
    launchable, call = typical_launch(kernel)
    walked = sum(rows * columns for rows, columns in call.spaces)
    # A tensor larger than the space is only looked up in.
    streamed = {
        # A mask that is broadcast gives a thread as many elements as the floats beside it.
        name: 64 if tensor.dtype == torch.bool and tensor.numel() < walked else 128
        for name, tensor in zip(launchable.function.arg_names, call.tensors)
        if tensor.nbytes >= LARGE_BYTES and tensor.numel() <= 4 * walked
        if re.search(rf"tl\.load\({name}\b", kernel.source)
    }
    most = 0
    for tile in launchable.tiles(call)[:tile_count]:
        compiled, registers, spills = compiled_with_usage(launchable, call, tile)
        widths = load_widths(compiled, kernel.source)
        assert spills == 0, f"{kernel} spills {spills} bytes with {tile}"
        narrow = {
            name: widths.get(name) for name, bits in streamed.items() if min(widths.get(name, [0])) < bits
        }
        assert not narrow, f"{kernel} loads {narrow} bits with {tile}"
        most = max(most, registers)
    return most


def main():
    failed = False
    for name, model in {"Llama-3-8B": llama, "GPT-2": gpt2}.items():
        for mesh, plan in ((None, ()), SPLIT):
            kernels, registers = step_of(*model(), mesh, plan).kernels, []
            for kernel in kernels:
                try:
                    assert all(kernel.compile(target).kernel for target in TARGETS)
                    registers.append(check_on_sm_90(kernel))
                except AssertionError as error:
                    failed = True
                    print(error)
            passed = f"{len(registers)} of {len(kernels)} kernels pass"
            print(
                f"{name} on {mesh or 'one device'}: {passed}, with up to {max(registers)} registers",
                flush=True,
            )
    return failed


if __name__ == "__main__":
    sys.exit(main())
