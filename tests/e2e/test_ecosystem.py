"""Shardwright beside torchrun, Hugging Face's Trainer, torch.compile, the profiler and logging."""

import ast
import copy
import importlib.util
import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from copied_trainer import ShardedTrainer
from models import build, llama, text_batch
from ranks import on_ranks
from reference import assert_close, assert_same_state, assert_same_step, plan_for
from torch import nn
from trainers import as_launched
from training import batch_at, own_loss

import shardwright as sw
from shardwright.dialects.sw import parse_module

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_the_example_on_two_nodes(tmp_path):
    eager, tokenizer = llama(vocab_size=384, num_hidden_layers=1), hf.ByT5Tokenizer()
    eager.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split()
    script = [EXAMPLES / "finetune.py", "--model", tmp_path / "model", "--folder", tmp_path, "--steps", "4"]
    agents = [
        subprocess.Popen(
            [sys.executable, *launch, "--node-rank", str(node), *script],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        )
        for node in range(2)
    ]
    try:
        lines = [agent.communicate(timeout=240)[0] for agent in agents][0].splitlines()  # noqa: RUF015
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
    finetune = example("finetune")
    training = finetune.optimizer_for(eager, 4)
    expected = [finetune.train_step(eager, *training, ids).item() for ids in finetune.batches(tokenizer, 4)]
    assert [float(line.split()[3]) for line in lines[:4]] == pytest.approx(expected, rel=1e-5)
    exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert lines[4] == f"generated {finetune.continuation(exported, tokenizer)!r}"


def fit(make_trainer, model, folder, rows, resume=None):
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=2,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        use_cpu=True,
        disable_tqdm=True,
    )
    batch = text_batch(rows=32)
    dataset = [{key: value[row] for key, value in batch.items()} for row in range(32)]
    trainer = make_trainer(model, arguments, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=resume)
    return [value for entry in trainer.state.log_history[:4] for value in (entry["loss"], entry["grad_norm"])]


def fit_on_ranks(mesh, recipe, model, folder, resume=None):
    as_launched(mesh)
    sw.compile(model, mesh, plan_for(mesh), outputs="loss")
    return fit(lambda *a, **k: recipe(*a, **k, mesh=mesh), model, folder, 4 // mesh["dp"].size(), resume)


@pytest.mark.slow
def test_a_copy_of_the_released_trainer_class(tmp_path):
    recipe, model = ShardedTrainer, llama(num_hidden_layers=1)
    # In a process of its own, since accelerate keeps its state in globals.
    (expected,) = on_ranks({"one": 1}, lambda mesh: fit(hf.Trainer, model, tmp_path / "eager", 4))
    first = on_ranks({"dp": 2, "tp": 1}, fit_on_ranks, recipe, model, tmp_path / "first")[0]
    halfway = str(tmp_path / "first/checkpoint-2")
    resumed = on_ranks({"dp": 1, "tp": 2}, fit_on_ranks, recipe, model, tmp_path / "second", halfway)[0]
    assert first == pytest.approx(expected, rel=1e-4) and resumed == pytest.approx(expected, rel=1e-4)
    ours, theirs = (
        hf.LlamaForCausalLM.from_pretrained(tmp_path / f"{x}/checkpoint-4") for x in ("second", "eager")
    )
    assert_same_state(ours, theirs, 1e-4)


def losses_of_the_example(launcher, model, folder, *more):
    script = [EXAMPLES / "trainer.py", "--model", model, "--folder", folder, "--steps", "3", *more]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *launcher.split(), *script], check=True, timeout=900, env=environment)
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[name] for entry in history[:3] for name in ("loss", "grad_norm", "num_tokens")]


TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.mark.slow
def test_the_trainer_example_by_torchrun_and_accelerate_launch(tmp_path):
    model = tmp_path / "model"
    (
        llama(vocab_size=384, num_hidden_layers=1).save_pretrained(model),
        hf.ByT5Tokenizer().save_pretrained(model),
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # With --cpu it would need MPI. The script asks for CPUs itself.
    accelerate = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
    expected = losses_of_the_example("", model, tmp_path / "plain")
    assert losses_of_the_example(TORCHRUN, model, tmp_path / "tp", "--tp", "2") == pytest.approx(
        expected, rel=1e-4
    )
    assert losses_of_the_example(accelerate, model, tmp_path / "dp") == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.download
def test_the_trainer_example_on_a_pretrained_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = losses_of_the_example("", name, tmp_path / "plain")
    assert losses_of_the_example(TORCHRUN, name, tmp_path / "ranks") == pytest.approx(expected, rel=1e-3)


def test_as_a_backend_of_torch_compile(caplog):
    model, _ = build("llama")
    eager = copy.deepcopy(model)
    model.compile(backend="shardwright")
    with caplog.at_level(logging.INFO, "shardwright"):
        assert_same_step(model, eager, loss=own_loss, **batch_at(0))
    assert "compiled" in caplog.text


def test_the_backend_takes_graph_breaks_new_sizes_and_writes():
    def function(x, total):
        total += x.detach().sum()
        y = x.view(x.shape[0] // 2, -1).sin()
        return y * 2 if y.sum() > 0 else y.cos()

    compiled = torch.compile(function, backend="shardwright", options={"kernels": "aten"})
    for rows in (4, 6, 8, 10, 12):
        x, totals = torch.randn(rows, 3, requires_grad=True), torch.zeros(2)
        results = compiled(x, totals[0]), function(x, totals[1])
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.sum(), x)[0] for result in results))
        assert_close(*totals)


def profile_a_step(mesh):
    model = nn.Sequential()
    for name, layer in {"up": nn.Linear(8, 32), "it's # é": nn.GELU(), "down": nn.Linear(32, 8)}.items():
        model.add_module(name, layer)
    eager = copy.deepcopy(model)
    sw.compile(model, mesh, [sw.TensorParallel("tp", {"up": "colwise", "down": "rowwise"})])
    with torch.profiler.profile() as profile:
        assert_same_step(model, eager, torch.ones(64, 8))
    return {(event.name, child.name) for event in profile.events() for child in event.cpu_children}


def test_the_profiler_names_modules_on_collectives_and_kernels():
    nested = on_ranks({"tp": 2}, profile_a_step)[0]
    assert {("backward: down", "aten::mm"), ("forward: it's # \\xe9", "aten::gelu")} <= nested
    assert any(outer == "forward: all_reduce('tp') down" and "c10d" in inner for outer, inner in nested), (
        nested
    )


def test_one_switch_dumps_every_stage_and_the_code(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHARDWRIGHT_DUMP", str(tmp_path))
    model, x = sw.compile(nn.Linear(4, 4)), torch.ones(2, 4)
    model(x)
    *stages, program, traced = sorted((tmp_path / "rank0-compile0").iterdir())
    assert [path.stem[3:] for path in stages] == list(sw.explain(model, example_inputs=x).stages)
    for path in (traced, *stages):
        parse_module(path.read_text()).verify()
    assert {"forward", "backward"} <= {
        getattr(node, "name", "") for node in ast.parse(program.read_text()).body
    }
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("SHARDWRIGHT_DUMP", str(program))
    with pytest.raises(sw.ShardwrightError, match="cannot dump"):
        sw.compile(nn.Linear(4, 4))(x)
