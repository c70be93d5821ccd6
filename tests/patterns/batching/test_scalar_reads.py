import pytest
import torch
from torch import nn

from tests.support.advice import (
    Programs,
    built,
    causes_of,
    check_advice,
    check_silence,
    descend,
    found_in_own_trace,
    fused_sgd,
    mlp,
)
from tests.support.gpu import of_pattern, real_summary
from tests.support.live import matches
from torchtidy.estimate import measure

SLUG = "scalar-reads"
programs = Programs()


@programs.slow
def branch_on_each_pair(fixed):
    guesses, truths = torch.randint(3, (2, 200))

    def step():
        if fixed:
            return (guesses == truths).sum().item()
        hits = 0
        for guess, truth in zip(guesses, truths, strict=True):  # slow
            if guess == truth:  # slow
                hits += 1
        return hits

    return step


@programs.slow
def float_of_each_score(fixed):
    model, x = mlp(8, 8, 1), torch.randn(200, 8)

    def step():
        scores = model(x).squeeze(1)
        return scores.tolist() if fixed else [float(scores[i].detach()) for i in range(len(scores))]  # slow

    return step


@programs.slow
def tokens_index_a_list(fixed):
    lengths, tokens = list(range(50)), torch.randint(50, (8, 25))

    def step():
        rows = tokens.tolist() if fixed else tokens
        return [[lengths[token] for token in row] for row in rows]  # slow

    return step


@programs.slow
def best_class_of_each_row(fixed):
    logits = torch.randn(200, 5)

    def step():
        return logits.argmax(1).tolist() if fixed else [row.argmax().item() for row in logits]  # slow

    return step


@programs.slow
def two_lines_of_one_loop(fixed):
    losses, mask = torch.rand(200), torch.rand(200) > 0.5

    def step():
        values, wanted = (losses.tolist(), mask.tolist()) if fixed else (losses, mask)
        total = 0.0
        for i in range(200):
            if wanted[i]:  # slow
                total += float(values[i])  # slow
        return total

    return step


@programs.slow
def element_bound_to_a_name(fixed):
    scores = torch.rand(200)

    def step():
        kept = []
        for score in scores.tolist() if fixed else scores:  # slow
            if score > 0.2 and score < 0.9:  # slow
                kept.append(float(score))  # slow
        return kept

    return step


@programs.near_miss
def a_few_numbers_for_logging():
    model, x = mlp(8, 8, 4), torch.randn(8, 8)
    optimizer = fused_sgd(model.parameters())

    def step():
        output = model(x)
        return descend(optimizer, output).item(), [column.item() for column in output.detach().mean(0)]

    return step


@programs.near_miss
def loss_of_each_micro_batch():
    model, batches = mlp(8, 8, 4), torch.randn(20, 4, 8)

    def step():
        for batch in batches:
            loss = model(batch).square().mean()
            loss.backward()
            loss.item()

    return step


@programs.near_miss
def decoding_that_stops_at_a_token():
    model, table = mlp(8, 30), nn.Embedding(30, 8)

    @torch.no_grad()
    def step():
        token = torch.tensor([1])
        for _ in range(20):
            token = model(table(token)).argmax(1)
            if token[0].item() < 0:
                break

    return step


@programs.near_miss
def loop_that_writes_what_it_reads():
    def step():
        suppressed = torch.zeros(40, dtype=torch.bool)
        for i in range(39):
            if not suppressed[i]:
                suppressed[i + 1] = True

    return step


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


def test_a_trace_shows_the_loop_but_not_a_loss_that_is_logged():
    (finding,) = found_in_own_trace(built(vector_read_twice), SLUG)
    assert (finding.count, finding.evidence) == (200, "likely")
    assert found_in_own_trace(built(loss_of_each_micro_batch), SLUG) == []


def test_a_loop_in_inference_mode_is_replayed_in_it(monkeypatch):
    (cause,) = causes_of(torch.inference_mode()(built(vector_read_twice)), SLUG)
    monkeypatch.setattr(measure, "timed", lambda *_: torch.is_inference_mode_enabled())
    assert measure.replay_trial(cause.run, cause.lead, 0) is True


def vector_read_twice():
    values = torch.rand(100)
    return lambda: [values[i % 100].item() for i in range(200)]


@pytest.mark.parametrize("name", ["a100-recsys-items", "a100-switch-moe"])
def test_many_reads_of_different_things_are_no_loop(name):
    assert of_pattern(real_summary(name), SLUG) == []


def test_a_loop_that_reads_and_fills_a_table_is_one_finding_with_the_names_of_the_code():
    left, right = torch.rand(8, 2), torch.rand(8, 2)

    def step():
        overlaps = torch.empty(8, 8)
        for i in range(8):
            for j in range(8):
                overlaps[i, j] = min(left[i, 1], right[j, 1]).exp()

    ((slug, match),) = matches(step)
    assert slug == SLUG
    assert "left_list = left.tolist()" in match.fix
    assert "right_list = right.tolist()" in match.fix
