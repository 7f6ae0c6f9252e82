"""What `run.py` runs. Each check compares with eager on the same device."""

import contextlib
import copy
import importlib.util
import itertools
import threading
from functools import partial

import buckets
import decoder
import faults
import fusible
import odd_sizes
import script_checks
import torch
import torch.nn.functional as F
from cases import CASES
from families import families
from reference import (
    TOLERANCE,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    case_with_reference,
    loss_of,
    plan_for,
    whole,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.api.ranks.learning import REVIEWS
from shardwright.runtime.comm.native_collectives import NativeCollectives
from shardwright.runtime.comm.torch_transport import BatchedTransport
from shardwright.runtime.ops import grouped_matmul

HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None
OPERATOR_PARTS = 32
ATTENTION_FORMS = [
    (SDPBackend.FLASH_ATTENTION, torch.bfloat16, None),
    (SDPBackend.EFFICIENT_ATTENTION, torch.float32, "learned"),
    (SDPBackend.EFFICIENT_ATTENTION, torch.float32, None),
    (SDPBackend.EFFICIENT_ATTENTION, torch.bfloat16, "fixed"),
    (SDPBackend.CUDNN_ATTENTION, torch.bfloat16, None),
    (SDPBackend.CUDNN_ATTENTION, torch.float16, "fixed"),
]


def use_full_precision():
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def _compiled(module, mesh, kernels="triton"):
    return sw.compile(module, mesh, plan_for(mesh) if mesh else (), batch="global", kernels=kernels)


def case(device, mesh, name, kernels):
    module, reference, args, tolerance = case_with_reference(name, device)
    _compiled(module, mesh, kernels)
    # The second step takes the fast launches.
    for _ in range(2):
        assert_same_step(module, reference, *args, tolerance=tolerance)


def _llama(device):
    with torch.device(device):
        return decoder.Llama(decoder.TOY._replace(layers=2 if device == "cuda" else 1))


def llama(device, mesh, dtype):
    model = _llama(device).to(dtype)
    eager = copy.deepcopy(model)
    _compiled(model, mesh)
    for length in (16, 16, 23) if device == "cuda" else (16,):
        ids, labels = torch.randint(decoder.TOY.vocabulary, (2, 8, length)).to(device)
        assert_same_step(model, eager, ids, labels, loss=lambda loss: loss, tolerance=TOLERANCE[dtype])


def wide_llama(device, mesh, plan, steps=2):
    """Its weights are large enough to travel on their own, and to be in flight while kernels run."""
    with torch.device(device):
        model = decoder.Llama(decoder.Sizes(1024, 1536, 8, 4, 2001, 2))
        ids, labels = torch.randint(2001, (2, 4, 64))
    eager = copy.deepcopy(model)
    sw.compile(model, mesh, plan, batch="global")
    for _ in range(steps):
        assert_same_step(model, eager, ids, labels, loss=lambda loss: loss)


def _native(device, mesh):
    return NativeCollectives(BatchedTransport(mesh.get_group(0), torch.empty(0, device=device).device))


def bucket_launches(device, mesh):
    buckets.check_buckets(_native(device, mesh), device)


def buckets_on_the_gpu(mesh):
    """A bucket is one of NCCL's kernels, and a host that is far ahead of its GPU needs no more memory."""
    along, wholes = _native("cuda", mesh), buckets.terms_of(0, "cuda")
    cuts = [(dim, 1, shape[dim], 1) for shape, dim, _ in buckets.FORMS]

    def there_and_back():
        pieces = along.reduce_scatter(wholes, [("avg", cut) for cut in cuts], 0)()
        along.all_gather(pieces, cuts, 0)()
        along.all_to_all(pieces[:1], [(cuts[0], (1, 1, 1024, 1))], 0)()

    for _ in range(3):
        there_and_back()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        there_and_back()
        torch.cuda.synchronize()
    kernels = [event.name for event in profiler.events() if event.name.startswith("ncclDevKernel")]
    assert len(kernels) == 3, kernels
    torch.cuda.empty_cache()
    for _ in range(3):
        there_and_back()
    reserved = torch.cuda.memory_reserved()
    torch.cuda._sleep(1 << 31)
    for _ in range(20):
        there_and_back()
    assert torch.cuda.memory_reserved() == reserved


def filling(device, mesh, folder):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(16, 31), torch.nn.LayerNorm(31), torch.nn.Linear(31, 8))

    eager, batch = make().to(device), torch.randn(4, 16, device=device)
    for source in (None, folder):
        with torch.device("meta"):
            model = make()
        sw.compile(model, mesh, plan_for(mesh), batch="global", example_inputs=(batch,))
        sw.materialize(model, source)
        if source is None:
            eager.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
            sw.export(model, folder)
        assert_same_step(model, eager, batch)


def _train(model, optimizer, batches):
    for batch in batches:
        model(*batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def training(device, mesh, folder):
    """Local batches, accumulation, clipping and fused AdamW, with a checkpoint between the steps."""
    eager, ranks = _llama(device), mesh["dp"].size() if "dp" in mesh.mesh_dim_names else 1
    steps = torch.randint(decoder.TOY.vocabulary, (2, 2, 2, 2 * ranks, 16)).to(device)
    own = steps.chunk(ranks, 3)[mesh.get_local_rank("dp") if ranks > 1 else 0]
    # With a small eps, Adam would magnify the rounding of gradients near zero.
    adam = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True)
    reference = adam(eager.parameters())
    for step, model in enumerate([copy.deepcopy(eager), _llama(device)]):
        sw.compile(model, mesh, plan_for(mesh), example_inputs=tuple(own[0, 0]))
        optimizer = adam(model.parameters())
        if step:
            sw.load_checkpoint(folder, model, optimizer)
        with sw.no_sync(model):
            model(*own[step, 0]).backward()
        _train(model, optimizer, own[step, 1:])
        _train(eager, reference, steps[step])
        assert_same_state(model, eager)
        sw.save_checkpoint(folder, model, optimizer)


def low_precision(device, mesh, float8):
    """bf16 over f32 weights, and float8 matmuls, stay as near to f32 as their few bits allow."""
    model, batch = _llama(device), torch.randint(decoder.TOY.vocabulary, (2, 8, 16)).to(device)
    eager = copy.deepcopy(model)
    plan = [
        sw.FSDP("dp", param_dtype=torch.bfloat16) if isinstance(role, sw.FSDP) else role
        for role in plan_for(mesh)
    ]
    sw.compile(model, mesh, plan, batch="global", float8=float8)
    for module in (model, eager):
        module(*batch).backward()
    ours, theirs = (torch.cat([whole(p.grad).flatten() for p in m.parameters()]) for m in (model, eager))
    assert (ours - theirs).norm() < (0.2 if float8 else 0.03) * theirs.norm()


def _hugging_face(device, name):
    import models

    model, batch = models.build(name)
    return model.to(device), copy.deepcopy(model), {key: tensor.to(device) for key, tensor in batch.items()}


def hugging_face(device, mesh, name):
    model, eager, batch = _hugging_face(device, name)
    assert_same_step(_compiled(model, mesh), eager, loss=lambda output: output.loss, **batch)


def autocast(device, mesh, dtype):
    model, eager, batch = _hugging_face(device, "gpt2")
    for module in (_compiled(model, mesh), eager):
        optimizer, scaler = torch.optim.SGD(module.parameters(), 0.1), torch.amp.GradScaler(device, 256.0)
        with torch.autocast(device, dtype):
            loss = module(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_gradients(model, eager, TOLERANCE[dtype])
    assert_same_state(model, eager, TOLERANCE[dtype])


def generating(device, mesh):
    model, eager, batch = _hugging_face(device, "nine heads")
    sw.compile(model.eval(), mesh, plan_for(mesh) if mesh else ())
    prompts = {key: batch[key][:2, -7:].flip(1) for key in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(*(module.generate(**prompts, **options) for module in (model, eager.eval())))


def _step(function, inputs):
    torch.manual_seed(1)
    outputs = function(*inputs)
    return [*outputs, *torch.autograd.grad(loss_of(outputs), [x for x in inputs if x.requires_grad])]


def _assert_same(ours, theirs, inputs):
    for actual, expected in zip(_step(ours, inputs), _step(theirs, inputs), strict=True):
        assert_close(actual, expected)


def family(name, function, make_inputs):
    """Large enough to be tuned, and to take many programs."""
    reference = sw.compile(function, kernels="aten") if "dropout" in name else function
    compiled, inputs = sw.compile(function, kernels="triton"), make_inputs()
    for _ in range(2):
        _assert_same(compiled, reference, inputs)


def attention(device, backend, dtype, bias):
    def attend(q, k, v, *mask):
        return [F.scaled_dot_product_attention(q, k, v, *mask, is_causal=not mask)]

    # The choice of a kernel is remembered by shape.
    length = 36 + backend.value
    inputs = [torch.randn(2, 4, length, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    if bias:
        inputs.append(
            torch.randn(1, 4, length, length, device=device, dtype=dtype, requires_grad=bias == "learned")
        )
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        _assert_same(sw.compile(attend), attend, inputs)


def long_masks(device, dtype):
    """A window over left-padded rows, long enough for tiles of each kind."""

    def attend(q, k, v):
        at = torch.arange(q.shape[2], device=q.device)
        starts = 700 * torch.arange(2, device=q.device).view(2, 1, 1, 1)
        seen = (at <= at[:, None]) & (at[:, None] - at < 2500) & ((at >= starts) | (at == at[:, None]))
        return [F.scaled_dot_product_attention(q, k, v, seen)]

    inputs = [torch.randn(2, 2, 4100, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    _assert_same(sw.compile(attend), attend, inputs)


def attention_dropout(device, mesh, backend, dtype, bias=None):
    """With equal scores and one-hot values, the output shows the mask and the values' gradient its sums."""

    def attend(q, v, mask):
        return checkpoint(F.scaled_dot_product_attention, q, q, v, mask, 0.5, use_reentrant=False)

    attend, outputs = _compiled(attend, mesh), []
    mask = bias and torch.zeros(1, 1, 64, 64, device=device, dtype=dtype, requires_grad=bias == "learned")
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        v = torch.eye(64, device=device, dtype=dtype).repeat(4, 1 + backend.value, 1, 1).requires_grad_()
        with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            outputs.append(attend(torch.zeros_like(v), v, mask))
        outputs[-1].sum().backward()
        assert_close(v.grad[..., 0], outputs[-1].detach().sum(2))
    first, again, other = outputs
    assert torch.equal(first, again) and not torch.equal(first, other) and not torch.equal(*first.chunk(2))
    assert 0.45 < (first > 0).float().mean() < 0.55


def dropout_never_waits(device):
    import models

    model = sw.compile(models.gpt2(attn_pdrop=0.1, resid_pdrop=0.1).to(device, torch.bfloat16))
    ids = torch.randint(97, (2, 16), device=device)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            model(input_ids=ids, labels=ids).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def grouped_product(device, dtype, width):
    """A width that is no multiple of 8 takes Triton's kernel, where bf16 would take the vendor's."""
    counts = [0, 300, 1, 0, 150, 61]
    ends = torch.tensor(counts, device=device).cumsum(0).int()
    rows, other = torch.randn(2, sum(counts), width, device=device).to(dtype)
    weights = torch.randn(len(counts), width, width, device=device).to(dtype)
    products = [part @ matrix for part, matrix in zip(rows.split(counts), weights)]
    assert_close(grouped_matmul(rows, weights, ends), torch.cat(products))
    sums = [a.t() @ b for a, b in zip(rows.split(counts), other.split(counts))]
    assert_close(grouped_matmul(rows.t(), other, ends), torch.stack(sums))


def experts(device, mesh, family):
    from mixtures import mixture
    from models import text_batch

    eager = mixture(family, num_hidden_layers=1).to(device)
    model, batch = copy.deepcopy(eager), {key: x.to(device) for key, x in text_batch(8).items()}
    first, *others = mesh.mesh_dim_names
    sw.compile(model, mesh, [sw.ExpertParallel(first), *map(sw.TensorParallel, others)], batch="global")
    assert_same_step(model, eager, loss=lambda output: output.loss, **batch)


def given_choices(device, mesh, dtype):
    """Rounding cannot change the routing, so 16 bits can be compared. One expert gets no tokens."""
    from mixtures import Experts

    eager = Experts(experts=8, slots=3).to(device, dtype)
    model, x = copy.deepcopy(eager), torch.randn(600, 16).to(device, dtype).requires_grad_()
    sw.compile(model, mesh, [sw.ExpertParallel("dp")] if mesh else (), batch="global")
    for _ in range(2):
        assert_same_step(model, eager, x, torch.rand(600, 7).topk(3).indices.to(device))


def chunked_loss(device, mesh, dtype):
    with torch.device(device):
        model = decoder.Llama(decoder.TOY._replace(vocabulary=8192, layers=1)).to(dtype)
        batch = torch.randint(8192, (2, 4, 512))
    eager = copy.deepcopy(model)
    assert_same_step(_compiled(model, mesh), eager, *batch, loss=lambda x: x * 64, tolerance=TOLERANCE[dtype])


def random_program(seed, device):
    with fusible.small_limits(seed % 4 == 3) if seed % 2 else contextlib.nullcontext():
        fusible.check(seed, device)


def operators(device, part):
    import operator_sweep

    verdicts = operator_sweep.sweep(None, list(operator_sweep.OPERATORS)[part::OPERATOR_PARTS], 2, device)
    wrong = [f"{name}: {detail}" for name, (outcome, detail) in verdicts.items() if outcome == "wrong"]
    refused = [name for name, (outcome, _) in verdicts.items() if outcome == "refused"]
    print(f"        {len(verdicts)} operators, of which these are refused: {refused}")
    assert verdicts and not wrong, "\n".join(wrong)


def wide_offsets(device, count):
    x = torch.zeros(count // 1024, 1024, dtype=torch.int8, device=device)
    x[-1] = 3
    doubled, tops = sw.compile(lambda x: (x * 2, x.amax(1)), kernels="triton")(x)
    assert doubled[-1].eq(6).all() and not doubled[:-1].any() and tops[-1] == 3 and not tops[:-1].any()


def kernels_compile_ahead(device):
    import triton

    model, threads = sw.compile(_llama(device)), []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: threads.append(
            threading.current_thread().name
        )
        model(*torch.randint(decoder.TOY.vocabulary, (2, 8, 16), device=device)).backward()
    assert threads and all(name.startswith("shardwright-triton") for name in threads), threads


def simulated_ranks(device):
    batch, axes = torch.randint(decoder.TOY.vocabulary, (2, 4, 16), device=device), {"dp": 2, "tp": 2}
    sw.check(_llama(device), axes, plan_for(axes), example_inputs=tuple(batch))


def cuda_graph(device):
    model = _llama(device).bfloat16()
    eager, batch = copy.deepcopy(model), torch.randint(decoder.TOY.vocabulary, (2, 8, 16), device=device)
    sw.compile(model)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model(*batch).backward()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with torch.cuda.graph(graph):
        model(*batch).backward()
    batch.random_(decoder.TOY.vocabulary)
    graph.replay()
    eager(*batch).backward()
    assert_same_gradients(model, eager)


def _anywhere(device, toy, mesh):
    for dtype in (torch.float32, torch.bfloat16)[: 1 if toy else None]:
        yield f"Llama in {dtype}", partial(llama, device, mesh, dtype)
    if not toy:
        yield "odd matmuls", partial(odd_sizes.check, mesh, device)
        for dtype in (torch.bfloat16, torch.float16):
            yield f"chunked loss in {dtype}", partial(chunked_loss, device, mesh, dtype)
    if not toy and HAS_TRANSFORMERS:
        import models

        for name in ("llama", "nine fused heads", "t5", "resnet") if mesh else models.MODELS:
            yield f"Hugging Face's {name}", partial(hugging_face, device, mesh, name)
        for dtype in (torch.bfloat16, torch.float16):
            yield f"autocast to {dtype}", partial(autocast, device, mesh, dtype)
        if mesh is None or mesh.mesh_dim_names == ("dp",):
            yield "experts in bf16", partial(given_choices, device, mesh, torch.bfloat16)
        if mesh is None or mesh.mesh_dim_names == ("tp",):
            yield "generating", partial(generating, device, mesh)
    # On a mesh, both forms of kernel sit between the same collectives.
    for name, kernels in itertools.product(list(CASES)[: 1 if toy else None], ("triton", "aten")):
        if mesh is None or kernels == "triton":
            yield f"{name}, {kernels}", partial(case, device, mesh, name, kernels)


def on_a_mesh(device, toy, mesh, folder):
    # At toy sizes each check runs on one mesh.
    if not toy or "dp" in mesh.mesh_dim_names:
        yield "training and resuming", partial(training, device, mesh, f"{folder}/checkpoint")
        for float8 in (True, False)[: 1 if toy else None]:
            yield f"low precision, {float8=}", partial(low_precision, device, mesh, float8)
        yield "filling and exporting", partial(filling, device, mesh, f"{folder}/exported")
        yield "a bucket is one launch", partial(bucket_launches, device, mesh)
    if HAS_TRANSFORMERS and "dp" in mesh.mesh_dim_names:
        for name in ("qwen2_moe", "gpt_oss", "deepseek_v3")[: 1 if toy else None]:
            yield f"expert parallelism, {name}", partial(experts, device, mesh, name)
    if device == "cuda":
        yield "a bucket is one kernel, and its buffers are reused", partial(buckets_on_the_gpu, mesh)
    if not toy:
        first, last = mesh.mesh_dim_names[0], mesh.mesh_dim_names[-1]
        plans = {
            "data parallel": [sw.DataParallel(axis) for axis in mesh.mesh_dim_names],
            "sequence parallel": ([] if first == last else [sw.FSDP(first)])
            + [sw.TensorParallel(last, sequence=True)],
            "automatic": [sw.Auto(*mesh.mesh_dim_names)],
        }
        yield "attention dropout", partial(attention_dropout, device, mesh, *ATTENTION_FORMS[4])
        for name, plan in plans.items():
            yield f"a wide Llama, {name}", partial(wide_llama, device, mesh, plan)
        # The ranks time their steps, and may change their schedule between them.
        yield "many steps", partial(wide_llama, device, mesh, plan_for(mesh), REVIEWS[1] + 1)
        yield from script_checks.on_a_mesh(device, mesh, folder)
    if not toy or "tp" in mesh.mesh_dim_names:
        yield from _anywhere(device, toy, mesh)


def operator_samples(device):
    # Torch's own samples need this package.
    for part in range(OPERATOR_PARTS) if importlib.util.find_spec("expecttest") else ():
        yield f"operators, part {part}", partial(operators, device, part)


def on_one_device(device, toy, folder):
    if device == "cuda" and not toy:
        yield "a rank dies, and a rank stalls", partial(faults.the_other_names_the_collective, folder)
    if not toy:
        yield from _anywhere(device, toy, None)
    if not HAS_TRANSFORMERS:
        print("Without transformers, Hugging Face's models are left out.")
    elif toy:
        yield "Hugging Face's gpt2", partial(hugging_face, device, None, "gpt2")
    sizes = (decoder.TOY, 2, 8) if toy else (decoder.Sizes(vocabulary=32000), 2, 1024)
    for name, found in list(families(*sizes, device).items())[: 1 if toy else None]:
        yield name, partial(family, name, *found)
    # Narrow rows take other tiles.
    for width in () if toy else (128, 768):
        for name, found in list(families(decoder.Sizes(width, 3 * width, 2, 1), 4, 4099, device).items())[:4]:
            yield f"{name}, {width} wide", partial(family, name, *found)
    for form in ATTENTION_FORMS[: 2 if toy else None]:
        name = f"{form[0].name}, {form[1]}, {form[2] or 'no'} mask"
        yield f"attention: {name}", partial(attention, device, *form)
        yield f"attention dropout: {name}", partial(attention_dropout, device, None, *form)
    for dtype in () if toy else (torch.float32, torch.bfloat16):
        yield f"long masks, {dtype}", partial(long_masks, device, dtype)
    for dtype, width in itertools.product((torch.float32, torch.bfloat16, torch.float16), (256, 100)):
        yield f"grouped product, {dtype}, {width} wide", partial(grouped_product, device, dtype, width)
    for seed in range(2 if toy else 100):
        yield f"random program {seed}", partial(random_program, seed, device)
    yield "64-bit offsets", partial(wide_offsets, device, 1 << 12 if toy else (1 << 31) + (1 << 20))
    if device == "cuda":
        if HAS_TRANSFORMERS:
            yield "dropout never waits for the GPU", partial(dropout_never_waits, device)
        yield "kernels compile ahead", partial(kernels_compile_ahead, device)
        yield "sw.check", partial(simulated_ranks, device)
        yield "a step in a CUDA graph", partial(cuda_graph, device)
