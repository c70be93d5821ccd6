"""TabNet on Covertype-shaped rows, with ghost batches of 128."""

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_tabnet.tab_network import TabNet

from benchmarks.libraries.common import seed, trainer

np.int = int  # which these releases use, and NumPy has dropped


def build(fixed: bool):
    seed()
    model = TabNet(54, 7, n_d=16, n_a=16, virtual_batch_size=128, device_name="cpu")
    rows, labels = torch.randn(4096, 54), torch.randint(7, (4096,))
    return trainer(model, lambda: F.cross_entropy(model(rows)[0], labels))
