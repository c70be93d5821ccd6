"""Fine-tunes on a tiny data set, so that an epoch (one step here) is only a few batches."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Crops(Dataset):
    def __init__(self):
        self.images, self.labels = torch.rand(32, 3, 40, 40), torch.randint(5, (32,))

    def __len__(self):
        return 32

    def __getitem__(self, i):
        return self.images[i, :, 4:36, 4:36].flip(-1), int(self.labels[i])


def build(fixed: bool):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(6272, 5)
    )
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Crops(), 8, num_workers=2, persistent_workers=fixed)  # slow

    def step():
        for images, labels in loader:  # slow
            opt.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            opt.step()
        return loss.detach()

    return step
