"""Decides between a rewritten function and its original, from calls that the user makes in any case."""

from statistics import median, median_low

from torchtidy.dynamo.record import Timing
from torchtidy.dynamo.turn import Turn, is_observed

_FEWEST_TO_KEEP, _FEWEST_TO_DROP = 2, 3  # turns of the original
_ENOUGH, _ENOUGH_AT_MANY_SIZES = 8, 16
_CLEAR_GAIN, _CLEAR_LOSS = 1.1, 1.03


class Race:
    """The times of one kind of call. Each call runs one version, so they do not come in pairs."""

    def __init__(self) -> None:
        self.turn: Turn | None = None
        self.timing: Timing | None = None
        self.has_rewrite = False  # whether a rewritten graph has run in such a call
        self.traced_calls = 0
        self._original: list[float] = []  # seconds for each element of the inputs
        self._rewritten: list[float] = []
        self._sizes: list[int] = []

    def start_turn(self) -> Turn:
        # The rewrite is expected to win, so after the first two turns of each it gets two in three.
        is_due = len(self._rewritten) >= max(2, 2 * len(self._original))
        self.turn = Turn(is_original=is_due and not is_observed())
        return self.turn

    def end_turn(self) -> None:
        turn, self.turn = self.turn, None
        if turn is None or not (turn.is_fair and self.has_rewrite):
            return
        (self._original if turn.is_original else self._rewritten).append(turn.seconds / sum(turn.sizes))
        self._sizes += turn.sizes
        if self._is_decided():
            size = median(self._sizes)
            before, after = median_low(self._original) * size, median_low(self._rewritten) * size
            self.timing = Timing(before, after, len(self._sizes))

    def _is_decided(self) -> bool:
        original, rewritten = self._original, self._rewritten
        if len(set(self._sizes)) > 1:
            return len(original) >= _ENOUGH_AT_MANY_SIZES
        # Noise only adds time, so the loser's best turn is held against the winner's usual one.
        if len(original) >= _FEWEST_TO_KEEP and min(original) > _CLEAR_GAIN * median_low(rewritten):
            return True
        if len(original) >= _FEWEST_TO_DROP and min(rewritten) > _CLEAR_LOSS * median_low(original):
            return True
        return len(original) >= _ENOUGH
