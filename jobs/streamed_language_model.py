"""Trains a small GPT-2 from scratch on a stream of text. It needs `transformers` and `datasets`.

The text is the lines of Python's standard library, and a token is a byte, so nothing is downloaded.
"""

import sysconfig
from pathlib import Path

from datasets import IterableDataset
from transformers import ByT5Tokenizer, DataCollatorForLanguageModeling, GPT2Config, GPT2LMHeadModel

import raydp

LENGTH = 64


def build(width: int = 64, layers: int = 2) -> raydp.Workload:
    tokenizer = ByT5Tokenizer(extra_ids=0)
    files = sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))

    def lines(files: list[str]) -> IterableDataset:
        stream = IterableDataset.from_text(files).filter(lambda row: len(row["text"].strip()) > 20)
        stream = stream.shuffle(seed=0, buffer_size=5000)
        return stream.map(lambda row: tokenizer(row["text"].strip(), truncation=True, max_length=LENGTH))

    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    return raydp.Workload(
        model=lambda: GPT2LMHeadModel(GPT2Config(n_positions=LENGTH, n_embd=width, n_layer=layers, n_head=4, **tokens)),
        train=lines(files[10:]),
        validation=lines(files[:10]).take(500),
        collate=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
