import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, refused
from tests.support.server import Server, bare_environment, until

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
QUICKLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


def spans_in(requests):
    return [span for r in list(requests) for a in r.resource_spans for b in a.scope_spans for span in b.spans]


def metrics_in(requests):
    return {
        m.name: m for r in requests for a in r.resource_metrics for b in a.scope_metrics for m in b.metrics
    }


def posted_spans(receiver):
    parse = trace_service_pb2.ExportTraceServiceRequest.FromString
    return spans_in(parse(post.body) for post in receiver.accepted("/v1/traces"))


def posted_tokens(receiver):
    parse = metrics_service_pb2.ExportMetricsServiceRequest.FromString
    metrics = metrics_in(parse(post.body) for post in receiver.accepted("/v1/metrics"))
    return {
        (attributes(point)["gen_ai.agent.name"], kind): point.as_int
        for kind in ("input", "output")
        for point in metrics[f"gen_ai.client.inference.usage.{kind}_tokens"].sum.data_points
    }


def named(spans, start):
    return [span for span in spans if span.name.startswith(start)]


def test_a_real_agents_turn_joins_the_callers_trace_with_no_text(start_server, receiver):
    server = start_server(f'[telemetry]\notlp_endpoint = "{receiver.url}/"\n', env=QUICKLY, http=True)
    session = server.session("codex", model="gpt-5", permission_policy=ALLOW_ALL)
    headers = {"authorization": f"Bearer {server.token}", "traceparent": f"00-{TRACE}-{CALLER}-01"}
    url = f"{server.http_url}/v1/sessions/{session.id}/turns"
    reply = httpx.post(
        url, headers=headers, json={"prompt": "RUN echo private; false\nSAY private"}, trust_env=False
    )
    ended = session.finish(pb.Turn(id=reply.json()["id"])).turn
    assert session.run("FAIL 401 private").outcome == "FAILED AUTH"
    server.check_and_clear()
    assert server.stop() == 0

    spans = [span for span in posted_spans(receiver) if span.trace_id.hex() == TRACE]
    [call], [turn], [tool] = (
        named(spans, name) for name in ("sandlot.v1.", "invoke_agent codex", "execute_tool ")
    )
    assert call.name == "sandlot.v1.AgentService/CreateTurn"
    assert [span.parent_span_id for span in (call, turn, tool)] == [
        bytes.fromhex(CALLER),
        call.span_id,
        turn.span_id,
    ]
    assert (
        turn.start_time_unix_nano
        < tool.start_time_unix_nano
        < tool.end_time_unix_nano
        < turn.end_time_unix_nano
    )
    assert attributes(turn) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "codex",
        "gen_ai.provider.name": "scripted",
        "gen_ai.request.model": "gpt-5",
        "gen_ai.conversation.id": session.id,
        "gen_ai.usage.input_tokens": 200,
        "gen_ai.usage.cache_read.input_tokens": 80,
        "gen_ai.usage.output_tokens": 40,
        "sandlot.cost_usd": ended.usage.cost_usd,
        "sandlot.turn.id": ended.id,
        "sandlot.turn.stop_reason": "COMPLETED",
    }
    assert attributes(tool)["sandlot.tool.category"] == "COMMAND"

    failed = named(posted_spans(receiver), "invoke_agent")[1]
    assert (failed.status.code, attributes(failed)["error.type"]) == (failed.status.STATUS_CODE_ERROR, "AUTH")
    assert failed.trace_id.hex() != TRACE
    assert not any(b"private" in post.body for post in receiver.posts)

    assert posted_tokens(receiver) == {("codex", "input"): 200, ("codex", "output"): 40}


def test_a_delegated_turn_is_a_child_of_the_turn_that_delegates(start_server, receiver):
    config = f'[telemetry]\notlp_endpoint = "{receiver.url}"\n[profiles.worker]\nagent = "fake"\n'
    server = start_server(config, env=QUICKLY)
    session = server.session("codex", delegation={"profiles": ["worker"]}, permission_policy=ALLOW_ALL)
    said = session.ask(
        'TOOL mcp__sandlot__delegate {"tasks": [{"profile": "worker", "prompt": "USAGE 7 3"}]}'
    )
    assert "COMPLETED" in said
    server.check_and_clear()
    assert server.stop() == 0
    [parent], [child] = (
        named(posted_spans(receiver), f"invoke_agent {agent}") for agent in ("codex", "fake")
    )
    assert (child.trace_id, child.parent_span_id) == (parent.trace_id, parent.span_id)
    assert posted_tokens(receiver) == {
        ("codex", "input"): 200,
        ("codex", "output"): 40,
        ("fake", "input"): 7,
        ("fake", "output"): 3,
    }


class Collector:
    def __init__(self, reply):
        self.requests, self._reply = [], reply

    def Export(self, request, _):
        self.requests.append(request)
        return self._reply


def test_content_on_request_over_grpc_and_a_turn_cut_by_a_crash(start_server):
    traces = Collector(trace_service_pb2.ExportTraceServiceResponse())
    metrics = Collector(metrics_service_pb2.ExportMetricsServiceResponse())
    collector = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, collector)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, collector)
    url = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    config = f'[telemetry]\notlp_endpoint = "{url}"\notlp_protocol = "grpc"\ninclude_content = true\n'
    server = start_server(config, env={**QUICKLY, "OTEL_SERVICE_NAME": "ours"})
    session = server.session(secrets={"KEY": "a-hidden-value"})
    session.ask("AGENT RUN echo from-the-tool $KEY\nSAY the answer")
    [turn] = until(lambda: named(spans_in(traces.requests), "invoke_agent"))
    inner, outer = named(spans_in(traces.requests), "execute_tool")
    assert (inner.parent_span_id, outer.parent_span_id) == (outer.span_id, turn.span_id)
    assert "from-the-tool" in attributes(inner)["gen_ai.tool.call.result"]
    assert "the answer" in attributes(turn)["gen_ai.output.messages"]
    assert attributes(traces.requests[0].resource_spans[0].resource)["service.name"] == "ours"

    session.wait_for("item_delta", turn=session.start("SAY started\nONCE HANG\nFAIL 500"))
    server.restart()
    [cut] = until(lambda: named(spans_in(traces.requests), "invoke_agent")[1:])
    assert attributes(cut)["error.type"] == "PROVIDER"
    assert server.stop() == 0
    collector.stop(None)
    assert "gen_ai.invoke_agent.duration" in metrics_in(metrics.requests)
    assert not any(b"a-hidden-value" in request.SerializeToString() for request in traces.requests)


def test_prometheus_and_a_collector_that_never_answers(start_server, receiver):
    receiver.status = lambda _: None
    server = start_server(
        f'[telemetry]\nprometheus = "127.0.0.1:0"\notlp_endpoint = "{receiver.url}"\n', env=QUICKLY
    )
    session = server.session(retry_policy={"max_retries": 1, "initial_backoff": {"nanos": 1}})
    session.ask("PERMIT true\nUSAGE 70 30 0 0.25")
    session.run("FAIL 500")
    session.wait_for_state("IDLE")
    with refused("NOT_FOUND"):
        server.driver("nobody").get()

    text = httpx.get(re.search(r"http://\S+/metrics", server.log)[0], trust_env=False).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def value(name, **labels):
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )

    assert value("gen_ai_invoke_agent_duration_seconds_count") == 2
    assert value("gen_ai_invoke_agent_duration_seconds_count", error_type="PROVIDER") == 1
    assert value("gen_ai_client_inference_usage_output_tokens_total", gen_ai_agent_name="fake") == 30
    assert value("sandlot_cost_total") == 0.25
    assert value("gen_ai_execute_tool_duration_seconds_count", sandlot_tool_status="COMPLETED") == 1
    assert value("sandlot_request_duration_seconds_count", sandlot_request_state="RESOLVED") == 1
    assert value("sandlot_turn_queue_duration_seconds_count") == 2
    assert value("sandlot_notices_total", sandlot_notice_kind="BACKOFF") == 1
    assert (value("sandlot_sessions"), value("sandlot_sessions", sandlot_session_state="IDLE")) == (1, 1)
    assert value("rpc_server_call_duration_seconds_count", rpc_response_status_code="NOT_FOUND") == 1

    server.check_and_clear()
    started = time.monotonic()
    assert server.stop() == 0
    assert time.monotonic() - started < 20, "a supervisor would have killed it"


def test_nothing_is_imported_while_it_is_off(start_server):
    server = start_server(env={"PYTHONPROFILEIMPORTTIME": "1"})
    server.session().ask("SAY hi")
    assert "sandlot_server.observability.startup" in server.log
    assert not re.search(r"opentelemetry|prometheus|jinja2|observability\.(telemetry|webhooks)", server.log)


def test_a_port_in_use_is_named(receiver):
    with closing(Server(f'[telemetry]\nprometheus = "{receiver.url.removeprefix("http://")}"\n')) as server:
        with pytest.raises(AssertionError):
            server.start()
        assert "config.toml: telemetry.prometheus: cannot listen on" in server.log


def test_a_missing_extra_is_named(tmp_path):
    (config := tmp_path / "config.toml").write_text('[telemetry]\nprometheus = "127.0.0.1:0"\n')
    code = "import sys; sys.modules['opentelemetry'] = None; from sandlot_server.cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        code,
        "serve",
        "--config",
        config,
        "--listen",
        "127.0.0.1:0",
        "--http",
        "off",
    ]
    ran = subprocess.run(command, env=bare_environment(tmp_path), capture_output=True, text=True)
    assert ran.returncode == 1
    assert "pip install 'sandlot[telemetry]'" in ran.stderr
