"""Finds the optimizers and modules that exist, wherever and whenever they were made."""

import inspect
from typing import Any

import torch

from torchtidy import compat
from torchtidy.capture.heap import instances_of
from torchtidy.measure.equivalence import float32_precision
from torchtidy.model.facts import Facts, Optimizer, Parameter, ParameterGroup


def describe_heap(facts: Facts) -> None:
    found = instances_of(torch.optim.Optimizer, torch.nn.Module)

    # A wrapper such as Lightning's or Accelerate's has no groups of its own, or shares them.
    by_groups = {
        id(vars(each)["param_groups"]): each
        for each in reversed(found)
        if issubclass(type(each), torch.optim.Optimizer) and "param_groups" in vars(each)
    }
    facts.optimizers = [_describe_optimizer(optimizer) for optimizer in by_groups.values()]

    facts.default_dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    facts.tf32_matmuls = float32_precision(torch.backends.cuda.matmul) == "tf32"
    facts.in_eval_mode = set()
    for module in found:
        if vars(module).get("training") is False:
            facts.in_eval_mode.update(map(id, compat.own_parameters(module)))


def _describe_optimizer(optimizer: torch.optim.Optimizer) -> Optimizer:
    kind = type(optimizer)
    stock = next(base for base in kind.__mro__ if base.__module__.startswith("torch.optim."))
    runs_stock_step = inspect.unwrap(kind.step) is inspect.unwrap(stock.step)  # type: ignore[attr-defined]
    accepted = inspect.signature(stock if runs_stock_step else kind).parameters
    return Optimizer(
        name=kind.__name__,
        stock=stock.__name__ if runs_stock_step else None,
        options=frozenset({"foreach", "fused"} & accepted.keys()),
        groups=tuple(_describe_group(group) for group in optimizer.param_groups),
    )


def _describe_group(group: dict[str, Any]) -> ParameterGroup:
    return ParameterGroup(
        settings={name: setting for name, setting in group.items() if _is_plain_data(setting)},
        parameters=tuple(_describe_parameter(parameter) for parameter in group["params"]),
    )


def _is_plain_data(setting: object) -> bool:
    if type(setting) is tuple:
        return all(map(_is_plain_data, setting))
    return setting is None or type(setting) in (bool, int, float, str)


def _describe_parameter(parameter: torch.Tensor) -> Parameter:
    is_plain = type(parameter) in (torch.Tensor, torch.nn.Parameter)
    gradient = parameter.grad if is_plain and parameter.is_leaf else None
    return Parameter(
        object_id=id(parameter),
        shape=() if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape),
        dtype=str(parameter.dtype).removeprefix("torch."),
        device=str(parameter.device),
        requires_grad=parameter.requires_grad,
        is_plain=is_plain and (gradient is None or gradient.layout == torch.strided),
    )
