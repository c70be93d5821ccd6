"""FiBiNET's bilinear interaction on Criteo's 26 fields. The fix is ours, not upstream's."""

import importlib.util
import sys
import types

import torch
import torch.nn.functional as F

from benchmarks.libraries.common import seed, trainer

# The package's own __init__ imports TensorFlow and asks PyPI for a newer version, so it is passed over.
package = types.ModuleType("deepctr_torch")
package.__path__ = importlib.util.find_spec("deepctr_torch").submodule_search_locations
sys.modules["deepctr_torch"] = package
from deepctr_torch.layers.interaction import BilinearInteraction


def build(fixed: bool):
    seed()
    layer, head = BilinearInteraction(26, 16, "interaction"), torch.nn.Linear(325 * 16, 1)
    table, ids, clicks = (
        torch.nn.Embedding(10000, 16),
        torch.randint(10000, (256, 26)),
        torch.rand(256, 1).round(),
    )
    if fixed:
        left, right = torch.triu_indices(26, 26, 1)

        def batched(x):
            x, weights = x.transpose(0, 1), torch.stack([linear.weight for linear in layer.bilinear])
            return (torch.bmm(x.index_select(0, left), weights.mT) * x.index_select(0, right)).transpose(0, 1)

        layer.forward = batched
    model = torch.nn.ModuleList([table, layer, head])
    return trainer(
        model, lambda: F.binary_cross_entropy_with_logits(head(layer(table(ids)).flatten(1)), clicks)
    )
