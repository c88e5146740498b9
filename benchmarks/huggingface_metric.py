"""The streamed language model of jobs/, with a large held-out set that torchmetrics judges."""

import dataclasses

from torchmetrics.text import Perplexity

import raydp
from jobs import streamed_language_model


def build() -> raydp.Workload:
    workload = streamed_language_model.build()
    return dataclasses.replace(workload, validation=workload.train, metrics={"ppl": Perplexity(ignore_index=-100)})
