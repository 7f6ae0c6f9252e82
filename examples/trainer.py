"""Fine-tunes a pretrained language model with TRL's `SFTTrainer`, from the meta device.

    torchrun --nproc-per-node 2 examples/trainer.py --folder run

Started by `python`, it trains the same model on one process without Shardwright, and logs the same losses.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import shardwright as sw

ROWS = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--folder", required=True, help="for the checkpoints and the trained model")
parser.add_argument("--tp", type=int, default=1, help="the other ranks share the batch, by FSDP")
parser.add_argument("--steps", type=int, default=8)
options = parser.parse_args()
ranks, on_gpu = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.is_available()

# Python's own reference manual, which every installation has.
paragraphs = [" ".join(text.split()) for name in sorted(topics) for text in topics[name].split("\n\n")]
data = Dataset.from_dict({"text": [text for text in paragraphs if 100 < len(text) < 400][:256]})
arguments = SFTConfig(
    options.folder,
    per_device_train_batch_size=ROWS * options.tp // ranks,
    max_steps=options.steps,
    logging_steps=1,
    bf16=on_gpu,
    use_cpu=not on_gpu,
)
if ranks == 1:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
else:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(options.model), dtype=torch.float32
        )
    shape = ranks // options.tp, options.tp
    mesh = init_device_mesh(arguments.device.type, shape, mesh_dim_names=("dp", "tp"))
    plan = [sw.FSDP("dp"), sw.TensorParallel("tp")]
    # Tensor parallelism infers its layouts from an example, which a model without values needs in advance.
    example = {"input_ids": torch.zeros(ROWS, 64, dtype=torch.long)} if options.tp > 1 else None
    sw.materialize(sw.compile(model, mesh, plan, example_inputs=example), options.model)

tokenizer = AutoTokenizer.from_pretrained(options.model)
trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
if ranks > 1:
    sw.adapt(trainer, mesh, plan)
trainer.train()
trainer.save_model()
trainer.save_state()
trainer.accelerator.end_training()
