"""Lightning: one logger, and the plan and phase times follow.

python examples/lightning_trainer.py
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepwatch.integrations.lightning import StepwatchLogger


class Classifier(lightning.LightningModule):
    def __init__(self, width=128, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(self.layers(inputs), labels)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(2304, 32)
    labels = (inputs @ torch.randn(32, 10)).argmax(1)
    train = DataLoader(TensorDataset(inputs[:2048], labels[:2048]), batch_size=32, shuffle=True)
    held_out = DataLoader(TensorDataset(inputs[2048:], labels[2048:]), batch_size=64)
    trainer = lightning.Trainer(
        logger=StepwatchLogger("lightning"),
        max_epochs=args.epochs,
        devices=args.devices,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
    )
    trainer.fit(Classifier(), train, held_out)


if __name__ == "__main__":
    main()
