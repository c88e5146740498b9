"""Lightning, with a sanity check before training, accumulation, and the metric in a progress bar."""

import lightning
import torch
import torch.nn.functional as F
from common import WORLD, OwnClock, flags, network, points
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.utils.data import DataLoader

args, clock = flags(), OwnClock()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.samples = network(args.width), 0

    def training_step(self, batch, _):
        self.samples += len(batch[1])
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def optimizer_step(self, *arguments, **options):
        super().optimizer_step(*arguments, **options)
        clock.step(self.samples)
        self.samples = 0

    def validation_step(self, batch, _):
        clock.pause()
        self.log("val_loss", F.cross_entropy(self.network(batch[0]), batch[1]), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), args.lr)


trainer = lightning.Trainer(
    max_epochs=args.epochs, devices=WORLD, accumulate_grad_batches=2, callbacks=[TQDMProgressBar()]
)
trainer.fit(Classifier(), DataLoader(points(), args.batch, shuffle=True), DataLoader(points(200, 2), 50))
clock.report()
