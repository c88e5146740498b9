"""A small BERT as a raydp workload, and its step in Hugging Face's Trainer with that library's defaults."""

import tempfile
import time

import torch
import transformers
from datasets import Dataset

import raydp

WORDS = 30_522


def build(width: int, layers: int) -> raydp.Workload:
    draws = torch.Generator().manual_seed(0)
    sentences = (torch.randint(1, WORDS, (24 + index % 40,), generator=draws).tolist() for index in range(1024))
    data = Dataset.from_list([{"input_ids": each, "label": each[0] % 2} for each in sentences])
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    config = transformers.BertConfig(vocab_size=WORDS, num_hidden_layers=layers, **sizes)
    tokenizer = transformers.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "[MASK]": 4})
    return raydp.Workload(
        model=lambda: transformers.BertForSequenceClassification(config),
        train=data,
        test=data.select(range(2)),
        collate=transformers.DataCollatorWithPadding(tokenizer),
    )


class Clock(transformers.TrainerCallback):
    """Notes when the given steps end. It waits for a GPU at those alone, or it would slow the Trainer down."""

    def __init__(self, *steps: int) -> None:
        self.steps, self.ends = steps, []

    def on_step_end(self, _: object, state: transformers.TrainerState, *__: object, **___: object) -> None:
        if state.global_step in self.steps:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.ends.append(time.perf_counter())


def seconds_a_step(width: int, layers: int, batch_size: int, steps: int, lr: float, on: str) -> float:
    warmup = min(10, steps // 4)  # as raydp has it
    workload, clock = build(width, layers), Clock(warmup, steps)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": on == "cpu"}
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=batch_size, max_steps=steps, learning_rate=lr, **quiet
        )
        transformers.Trainer(workload.model(), arguments, workload.collate, workload.train, callbacks=[clock]).train()
    return (clock.ends[1] - clock.ends[0]) / (steps - warmup)


if __name__ == "__main__":
    import os

    from benchmarks.sides import serve

    del os.environ["WORLD_SIZE"]  # or the Trainer would look for a process group
    serve(seconds_a_step)
