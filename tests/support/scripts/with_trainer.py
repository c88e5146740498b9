"""Hugging Face's Trainer, with a tiny BERT, padded dict batches, accumulation, warm-up and checkpoints."""

import torch
from common import DEVICE, SAMPLES, OwnClock, flags
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

args, clock = flags(out="trained"), OwnClock()


def sentences(count):
    words = [torch.randint(1, 20, (4 + number % 5,)) for number in range(count)]
    return [{"input_ids": each, "labels": int(each[0] > 9)} for each in words]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([row["labels"] for row in rows])}


class Timing(TrainerCallback):
    def on_step_end(self, *_, **__):
        clock.step(2 * args.batch)

    def on_evaluate(self, *_, **__):
        clock.pause()


sizes = {"hidden_size": args.width, "intermediate_size": args.width, "num_hidden_layers": 1, "num_attention_heads": 2}
options = TrainingArguments(
    args.out,
    per_device_train_batch_size=args.batch,
    gradient_accumulation_steps=2,
    learning_rate=args.lr,
    warmup_steps=5,
    num_train_epochs=args.epochs,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to="none",
    use_cpu=DEVICE.type == "cpu",
    ddp_find_unused_parameters=False,
)
model = BertForSequenceClassification(BertConfig(vocab_size=20, max_position_embeddings=8, **sizes))
Trainer(model, options, collate, sentences(SAMPLES), sentences(64), callbacks=[Timing()]).train()
clock.report()
