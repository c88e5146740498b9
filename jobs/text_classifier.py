"""Fine-tunes a small pretrained model from the Hugging Face Hub. It needs `transformers` and `datasets`.

The task is to tell which package of Python's standard library a docstring is from, so the data needs no download.
"""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from datasets import Dataset
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import raydp

PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")


def docstrings() -> Iterator[dict[str, str | int]]:
    for label, package in enumerate(PACKAGES):
        files = Path(sysconfig.get_path("stdlib"), package).rglob("*.py")
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        texts = {ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        yield from ({"text": text, "label": label} for text in sorted(filter(None, texts)))


def build(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> raydp.Workload:
    tokenizer = AutoTokenizer.from_pretrained(name)
    data = Dataset.from_list(list(docstrings())).map(lambda row: tokenizer(row["text"], truncation=True, max_length=32))
    parts = data.train_test_split(test_size=0.25, seed=0)
    return raydp.Workload(
        model=lambda: AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(PACKAGES)),
        train=parts["train"],
        validation=parts["test"],
        collate=DataCollatorWithPadding(tokenizer),
        metrics={"f1": lambda logits, labels: f1_score(labels, logits.argmax(-1), average="macro")},
    )
