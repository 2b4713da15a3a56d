"""Calibrating dynamics on time averages, for when chaos leaves no trajectory to follow."""

from mizzle.dynamics.statistics.model import StatisticsModel, statistics_model

__all__ = ["StatisticsModel", "statistics_model"]
