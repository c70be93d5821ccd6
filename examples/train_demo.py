"""Trains a model that reads a machine's sensors and predicts its wear at each moment.

It is written the way such models often are, with two habits that cost more than they seem to.

    torchtidy run -o report.html examples/train_demo.py [--device cuda]
"""

import argparse
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SENSORS, SENSOR_WIDTH = 48, 8
MOMENTS, STATE_WIDTH, BATCH = 96, 128, 24


class WearModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calibrate = nn.Linear(SENSORS, SENSORS * SENSOR_WIDTH)
        self.mix = nn.Linear(SENSOR_WIDTH, 1)
        self.gates = nn.Linear(SENSORS, 2 * STATE_WIDTH)
        self.head = nn.Linear(STATE_WIDTH, 1)

    def encode(self, readings: Tensor) -> Tensor:
        features = F.relu(self.calibrate(readings))
        per_sensor = features.split(SENSOR_WIDTH, dim=-1)
        grid = torch.stack(per_sensor, dim=2)
        return self.mix(grid).squeeze(-1)

    def forward(self, readings: Tensor) -> Tensor:
        decay, stress = self.gates(self.encode(readings)).chunk(2, dim=-1)
        decay, stress = decay.sigmoid(), stress.tanh()
        state, history = readings.new_zeros(len(readings), STATE_WIDTH), []
        for moment in range(readings.size(1)):
            state = decay[:, moment] * state + stress[:, moment]
            history.append(state)
        return self.head(torch.stack(history, dim=1)).squeeze(-1)


def batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Simulated readings. Wear builds up with the load on the first few sensors."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        readings = torch.randn(BATCH, MOMENTS, SENSORS, generator=generator)
        yield readings, readings[..., :4].relu().mean(-1).cumsum(1) / MOMENTS


def training(
    prepare: Callable[[nn.Module], nn.Module] = lambda model: model, steps: int = 30, device: str = "cpu"
) -> Iterator[float]:
    """Yields the loss of each step."""
    torch.manual_seed(0)
    model = prepare(WearModel().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    for readings, wear in batches(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(model(readings.to(device)), wear.to(device))
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the wear model.")
    parser.add_argument("--device", default="cpu")
    for step, loss in enumerate(training(device=parser.parse_args().device)):
        if step % 10 == 9:
            print(f"step {step + 1}: loss {loss:.4f}")
