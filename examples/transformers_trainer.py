"""Transformers: one callback. A tiny GPT-2 learns to count, so nothing is downloaded.

python examples/transformers_trainer.py
"""

import argparse
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from stepwatch.integrations.transformers import StepwatchCallback


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    sequences = [torch.arange(start, start + 16) % 64 for start in range(256)]
    dataset = [{"input_ids": ids, "labels": ids} for ids in sequences]
    shape = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    shape.bos_token_id = shape.eos_token_id = 0
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            learning_rate=3e-3,
            logging_steps=5,
            eval_strategy="steps",
            eval_steps=0.25,
            save_steps=0.5,
            report_to="none",
        )
        Trainer(
            GPT2LMHeadModel(shape),
            arguments,
            train_dataset=dataset,
            eval_dataset=dataset[:32],
            callbacks=[StepwatchCallback("transformers")],
        ).train()


if __name__ == "__main__":
    main()
