"""Runs finetune.py on 2 x 2 ranks, kills it, resumes it on two, and compares it with one eager process.

    python examples/interrupted_run.py --folder run

It takes finetune.py's arguments. What the folder shows to be done already is not done again.
"""

import subprocess
import sys
from pathlib import Path

import finetune
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-3


def launch(ranks: int, log: Path, kill_after: int | None = None) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    lines = []
    with subprocess.Popen(
        [*command, finetune.__file__, *sys.argv[1:], "--tp", "2"], stdout=subprocess.PIPE, text=True
    ) as agent:
        for line in agent.stdout or ():
            print(f"{ranks} ranks: {line}", end="", flush=True)
            lines.append(line)
            if line.startswith(f"step {kill_after} "):
                for process in (*psutil.Process(agent.pid).children(), agent):
                    process.kill()
                print(f"{ranks} ranks: killed")
                break
        else:
            if agent.wait() or kill_after is not None:
                raise SystemExit("finetune.py did not get as far as it should")
    log.write_text("".join(lines))


def main() -> None:
    options = finetune.parse_arguments()
    options.folder.mkdir(parents=True, exist_ok=True)
    first, second = options.folder / "first.log", options.folder / "second.log"
    if not first.exists():
        launch(4, first, kill_after=options.save_every + 1)
    if not second.exists():
        launch(2, second)

    source = finetune.local_folder(options.model)
    tokenizer = AutoTokenizer.from_pretrained(source)
    eager = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    training = finetune.optimizer_for(eager, options.steps)
    expected = [
        finetune.train_step(eager, *training, ids).item()
        for ids in finetune.batches(tokenizer, options.steps)
    ]
    worst = 0.0
    for name, log in (("2 x 2", first), ("resumed on 2", second)):
        for words in (line.split() for line in log.read_text().splitlines() if line.startswith("step ")):
            step, loss = int(words[1]), float(words[3])
            print(f"step {step}: eager {expected[step]:.6f}, {name} {loss:.6f}")
            worst = max(worst, abs(loss - expected[step]))
    exported = AutoModelForCausalLM.from_pretrained(options.folder / "export")
    texts = {finetune.continuation(model, tokenizer) for model in (eager, exported)}
    if worst > TOLERANCE or len(texts) > 1 or f"generated {min(texts)!r}" not in second.read_text():
        raise SystemExit(f"the runs differ: losses by {worst:.1e}, and eager and the export say {texts}")
    print(f"The losses agree within {worst:.1e}. Eager, the ranks and the export all generate {min(texts)!r}")


if __name__ == "__main__":
    main()
