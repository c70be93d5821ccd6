"""`optimize` against eager on stock architectures: training and evaluation, with and without checkpointing.

    python -m benchmarks.differential [ARCHITECTURE]...

It compares outputs, gradients, buffers and the random streams after each of two calls, and times nothing.
A cell is "same" for the same bits, "close" within `assert_close`'s defaults, and "-" where it does not apply.
"""

import argparse
import copy
import gc
import math
import random
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtidy
from benchmarks.architectures import ARCHITECTURES
from benchmarks.harness import steady_process
from torchtidy.fx.rewrite import FAULT
from torchtidy.measure.equivalence import tensor_difference

_CALLS = 2


class Setting(NamedTuple):
    trains: bool
    checkpoint: str | None = None  # "around" the optimized model, or "inside" it by the library's switch


_SETTINGS = {
    "train": Setting(True),
    "train, checkpoint around": Setting(True, "around"),
    "eval": Setting(False),
    "eval, checkpoint around": Setting(False, "around"),
    "train, checkpoints inside": Setting(True, "inside"),
}


def _checkpoint_inside(model: Any) -> bool:
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return True
    if hasattr(model, "set_grad_checkpointing"):
        try:
            model.set_grad_checkpointing()
        except AssertionError:  # how timm says that it cannot
            return False
        return True
    dense_layers = [module for module in model.modules() if hasattr(module, "memory_efficient")]
    for layer in dense_layers:
        layer.memory_efficient = True
    return bool(dense_layers)


def _observe(model: nn.Module, setting: Setting, inputs: dict[str, Any], seed: int) -> dict[str, Any]:
    random.seed(seed)
    torch.manual_seed(seed)
    model.train(setting.trains).zero_grad()
    run: Callable[..., Any] = model
    if setting.checkpoint == "around":
        run = partial(checkpoint, model, use_reentrant=False)
    with torch.set_grad_enabled(setting != Setting(False)):
        result = run(**inputs)
    output = result if torch.is_tensor(result) else result.last_hidden_state
    if output.requires_grad:
        (output * torch.randn(output.shape)).mean().backward()
    return {
        "the output": output,
        "the random streams": torch.tensor([random.random(), torch.rand(1)]),
        **{f"the gradient of {name}": parameter.grad for name, parameter in model.named_parameters()},
        **dict(model.named_buffers()),
    }


def _verdict(eager: dict[str, Any], ours: dict[str, Any]) -> str:
    values = [(name, eager[name], ours[name]) for name in eager]
    for name, wanted, got in values:
        if problem := tensor_difference(wanted, got):
            return f"DIFFER in {name}: {problem}"
    return "close" if any(tensor_difference(wanted, got, exact=True) for _, wanted, got in values) else "same"


def compare(name: str) -> tuple[list[str], list[str]]:
    """A verdict for each setting, and the passes that were applied."""
    architecture = ARCHITECTURES[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    eager = architecture.build()
    with torch.no_grad():
        for parameter in eager.parameters():  # or weights that start at zero would hide whole branches
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    fast: Any = torchtidy.optimize(copy.deepcopy(eager), budget=math.inf)
    verdicts, rewrites = [], []
    for setting in _SETTINGS.values():
        if setting.checkpoint == "inside":
            fast = torchtidy.optimize(fast, budget=math.inf)  # the first may have settled on the original
            if not (_checkpoint_inside(eager) and _checkpoint_inside(fast)):
                verdicts.append("-")
                continue
        found = []
        for seed in range(_CALLS):
            inputs = architecture.inputs()
            found.append(_verdict(*(_observe(model, setting, inputs, seed) for model in (eager, fast))))
        verdicts.append(min(found))  # DIFFER, close, same
        rewrites.append(fast.rewrites)
    if faults := [str(entry) for each in rewrites for entry in each.declined if FAULT in entry.detail]:
        raise RuntimeError(faults[0])
    return verdicts, sorted({entry.name for each in rewrites for entry in each.applied})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE")
    names = parser.parse_args().names or list(ARCHITECTURES)
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"no such architecture: {', '.join(sorted(unknown))}")
    print(f"torch {torch.__version__}\n\n| architecture | {' | '.join(_SETTINGS)} | passes |")
    print("|---" * (len(_SETTINGS) + 2) + "|", flush=True)
    gc.freeze()  # or each collection would go through all that the libraries imported
    counts: Counter[str] = Counter()
    for name in names:
        try:
            verdicts, passes = compare(name)
        except Exception:
            counts["crashed"] += 1
            print(f"{name}: {traceback.format_exc()}", flush=True)
            continue
        counts.update(verdict.split()[0] for verdict in verdicts)
        counts["rewritten"] += bool(passes)
        print(f"| {name} | {' | '.join(verdicts)} | {', '.join(passes)} |", flush=True)
    print(f"\n{len(names)} architectures, {counts['rewritten']} with a rewrite")
    print(f"Settings with the same bits: {counts['same']}; close: {counts['close']}")
    print(f"Settings that differ: {counts['DIFFER']}; crashes: {counts['crashed']} (target: none)")
    raise SystemExit(bool(counts["DIFFER"] or counts["crashed"]))


if __name__ == "__main__":
    steady_process()
    main()
