"""The data loader inside Lightning and Accelerate."""

import cuda_pinned.torch as cpt
import pytest
import torch
from torch import nn
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = data.TensorDataset(*torch.arange(4608.0).sin().view(-1, 9).split([8, 1], 1))


def shared_mib():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if "RssShmem" in line)


def test_lightning_rebuilds_the_loader_as_it_was(gpu, lightning):
    loader = cpt.DataLoader(ROWS, 4, device="cuda:0", block_size=4096, pin_memory=True)
    again = lightning.fabric.utilities.data._update_dataloader(loader, data.RandomSampler(ROWS))
    assert type(again) is cpt.DataLoader
    assert (again.device, again.block_size, again.pin_memory) == ("cuda:0", 4096, True)


def test_a_lightning_fit_learns_the_same_and_pins_little(gpu, has_gpu, lightning, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.layer, self.peak = nn.Linear(8, 1), 0

        def training_step(self, batch):
            gpu.catch_up()
            self.peak = max(self.peak, shared_mib())
            return (self.layer(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(loader):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        kind, model = "gpu" if has_gpu else "cpu", Model()
        lightning.Trainer(max_epochs=3, accelerator=kind, devices=1, **quiet).fit(model, loader)
        return model

    theirs, before = fit(data.DataLoader(ROWS, 8)), shared_mib()
    ours = fit(cpt.DataLoader(ROWS, 8, num_workers=16))
    assert torch.equal(ours.layer.weight, theirs.layer.weight)
    print(f"16 workers shared {ours.peak - before:.2f} MiB")
    assert ours.peak - before < 128
    assert cpt.to_cpu(cpt.to_cuda(ours)) is ours


def test_an_accelerate_loop_is_no_worse_off(gpu, accelerate):
    def train(kind):
        torch.manual_seed(1)
        model, accelerator = nn.Linear(8, 1), accelerate.Accelerator()
        loader = kind(ROWS, 32, num_workers=2, pin_memory=True)
        prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
        model, optimizer, loader = prepared
        assert loader.pin_memory
        for inputs, targets in loader:
            accelerator.backward((model(inputs) - targets).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return model.weight

    assert torch.equal(train(cpt.DataLoader), train(data.DataLoader))
