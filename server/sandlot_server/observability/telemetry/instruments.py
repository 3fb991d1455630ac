"""Every metric. Those named gen_ai and rpc follow OpenTelemetry's semantic conventions."""

from opentelemetry.metrics import CallbackT, Histogram, Meter

_SECONDS = [0.01 * 2**power for power in range(19)]  # up to 44 minutes
_RPC_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10]


class Instruments:
    def __init__(self, meter: Meter, count_sessions: CallbackT) -> None:
        def seconds(name: str, description: str, bounds: list[float] = _SECONDS) -> Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=bounds)

        self.call = seconds("rpc.server.call.duration", "RPCs", _RPC_SECONDS)
        self.turn = seconds("gen_ai.invoke_agent.duration", "Turns, from their start to their end")
        self.queue = seconds("sandlot.turn.queue.duration", "Turns, from their acceptance to their start")
        self.tool = seconds("gen_ai.execute_tool.duration", "Tool calls")
        self.wait = seconds("sandlot.request.duration", "Permission requests and questions for a person")
        self.tokens = {
            name: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}", "Tokens of turns")
            for name in ("input_tokens", "output_tokens")
        }
        self.cost = meter.create_counter("sandlot.cost", "{USD}", "What turns have cost")
        self.notices = meter.create_counter("sandlot.notices", "{notice}", "Retries, fallbacks and the like")
        self.warm = meter.create_counter(
            "sandlot.warm.requests", "{session}", "Hits and misses of warm agents"
        )
        meter.create_observable_up_down_counter(
            "sandlot.sessions", [count_sessions], "{session}", "Sessions that are not suspended"
        )
