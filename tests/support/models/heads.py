"""Tiny Hugging Face models with each kind of head. They are made from a config, so nothing is downloaded."""

import torch
import transformers
from datasets import Dataset

import raydp

WORDS = 12
BERT = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
BERT |= {"num_attention_heads": 2, "num_labels": 3, "initializer_range": 0.5}


def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


def model(head, dropout=0.0):
    bert = transformers.BertConfig(**BERT, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    if head == "sequence":
        return transformers.BertForSequenceClassification(bert)
    if head == "token":
        return transformers.BertForTokenClassification(bert)
    if head == "causal":
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3}
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=WORDS, **sizes, **rates))
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=WORDS, dropout_rate=dropout, **sizes)
    )


def rows(head, count, seed):
    """Sentences of unequal length, with a column that no model takes."""
    draws = torch.Generator().manual_seed(seed)
    for index in range(count):
        ids = torch.randint(5, WORDS, (2 + index % 7,), generator=draws).tolist()
        labels = {
            "sequence": {"label": ids[0] % 3},
            "token": {"labels": [each % 3 if each > 6 else -100 for each in ids]},
            "causal": {},
            "seq2seq": {"labels": ids[::-2]},
        }
        yield {"text": "unused", "input_ids": ids, "attention_mask": [1] * len(ids), **labels[head]}


def collator(head):
    if head == "causal":
        return transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    kinds = {"sequence": "DataCollatorWithPadding", "token": "DataCollatorForTokenClassification"}
    return getattr(transformers, kinds.get(head, "DataCollatorForSeq2Seq"))(tokenizer())


def workload(head, **members):
    train, validation = (Dataset.from_list(list(rows(head, count, count))) for count in (23, 19))
    given = {"model": lambda: model(head), "train": train, "validation": validation, "collate": collator(head)}
    return raydp.Workload(**given | members)
