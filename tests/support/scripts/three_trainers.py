"""Trains briefly with the Trainer, Lightning and timm, which write their logs into the working directory.

`truth.json` gets the losses as the training loops saw them. Only the Trainer prints.
"""

import json
from pathlib import Path

import lightning
import timm.optim
import timm.utils
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor, ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_num_threads(1)
IMAGES, LABELS = torch.randn(96, 3, 8, 8), torch.randint(3, (96,))
truth = {"trainer": [], "lightning": [], "timm": [], "timm_top1": []}


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(192, 3)

    def forward(self, images, labels):
        loss = F.cross_entropy(logits := self.linear(images.flatten(1)), labels)
        if self.training:
            truth["trainer"].append(loss.item())
        return {"loss": loss, "logits": logits}


def with_the_trainer():
    rows = [{"images": image, "labels": label} for image, label in zip(IMAGES, LABELS, strict=True)]
    options = {"num_train_epochs": 3, "logging_steps": 5, "eval_strategy": "epoch", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(".", learning_rate=0.01, report_to="none", use_cpu=True, **options)
    trainer = transformers.Trainer(
        Classifier(), arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {"score": 0.25}
    )
    truth["trainer_speed"] = (metrics := trainer.train().metrics)["train_samples_per_second"]
    trainer.log_metrics("train", metrics)
    trainer.save_state()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(192, 3)

    def training_step(self, batch):
        loss = F.cross_entropy(self.linear(batch[0].flatten(1)), batch[1])
        truth["lightning"].append(loss.item())
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_acc", 0.25, on_step=True, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning():
    loader = DataLoader(TensorDataset(IMAGES, LABELS), 8)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    logger = CSVLogger(".", name="", version="")
    callbacks = [LearningRateMonitor(), ThroughputMonitor(lambda batch: len(batch[1]), window_size=2)]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, log_every_n_steps=3, logger=logger, callbacks=callbacks, **quiet
    )
    trainer.fit(Module(), loader, loader)


def with_timm():
    model = timm.create_model("test_resnet", num_classes=3)
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.05)
    for epoch in range(4):
        loss = F.cross_entropy(logits := model(IMAGES), LABELS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        truth["timm"].append(loss.item())
        truth["timm_top1"].append(top1 := timm.utils.accuracy(logits, LABELS)[0].item())
        scores = {"loss": 7.5, "top1": top1}
        timm.utils.update_summary(
            epoch, {"loss": loss.item()}, scores, "summary.csv", lr=0.05, write_header=epoch % 2 == 0
        )


with_the_trainer()
with_lightning()
with_timm()
Path("truth.json").write_text(json.dumps(truth))
