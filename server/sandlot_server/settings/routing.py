"""Which of a profile's routes a turn can take."""

import math

from sandlot import v1 as pb
from sandlot_server.settings.latency import Latencies


def holds(route: pb.Route, session: pb.Session, used: pb.Usage, prompt: str, latencies: Latencies) -> bool:
    budget = session.budget
    cost_left = budget.max_cost_usd - used.cost_usd if budget.HasField("max_cost_usd") else math.inf
    tokens = used.input_tokens + used.output_tokens
    tokens_left = budget.max_tokens - tokens if budget.HasField("max_tokens") else math.inf
    latency = latencies.median(route.profile)
    conditions = {
        "profile": True,
        "labels": set(route.labels.items()) <= set(session.labels.items()),
        "min_prompt_chars": len(prompt) >= route.min_prompt_chars,
        "max_prompt_chars": len(prompt) <= route.max_prompt_chars,
        "remaining_cost_usd_below": cost_left < route.remaining_cost_usd_below,
        "remaining_tokens_below": tokens_left < route.remaining_tokens_below,
        "max_latency": latency <= route.max_latency.ToNanoseconds() / 1e9,
    }
    return all(conditions[field.name] for field, _ in route.ListFields())
