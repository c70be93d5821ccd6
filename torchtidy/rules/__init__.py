"""What a pattern is, how patterns are found and chosen, and how their matches become causes."""

from torchtidy.fx.base import Case, Declined
from torchtidy.measure.trial import Trial
from torchtidy.rules.rule import Rule

__all__ = ["Case", "Declined", "Rule", "Trial"]
