"""The memory budget, the plan that divides it, and the limits that Warmup promises."""

from shard.memory.budget import find_budget, hold_to_budget
from shard.memory.estimate import (
    GRAPHED_PROMPT_TOKENS,
    MOST_DRAFTED_TOKENS,
    Purpose,
)
from shard.memory.lanes import create_lane
from shard.memory.loading import forecast, load_within_budget, open_model
from shard.memory.plan import Limits, MemoryPlan, Wanted
from shard.memory.planner import Planner
from shard.memory.slabs import HostSlab

__all__ = [
    "GRAPHED_PROMPT_TOKENS",
    "MOST_DRAFTED_TOKENS",
    "HostSlab",
    "Limits",
    "MemoryPlan",
    "Planner",
    "Purpose",
    "Wanted",
    "create_lane",
    "find_budget",
    "forecast",
    "hold_to_budget",
    "load_within_budget",
    "open_model",
]
