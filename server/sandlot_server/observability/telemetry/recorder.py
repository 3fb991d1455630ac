"""The core's Telemetry, on OpenTelemetry's API."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from google.rpc import code_pb2
from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Meter, Observation
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError, first_cause
from sandlot_server.observability.telemetry.follower import Follower
from sandlot_server.observability.telemetry.instruments import Instruments
from sandlot_server.sessions.log.observers import Telemetry
from sandlot_server.store.contract import DRAFT_PREFIX

_OUR_FAULTS = {"INTERNAL", "UNAVAILABLE"}


class Recorder(Telemetry):
    def __init__(self, tracer: Tracer, meter: Meter, include_content: bool) -> None:
        self._tracer = tracer
        self._instruments = Instruments(meter, self._count_sessions)
        self._include_content = include_content
        self._propagator = TraceContextTextMapPropagator()
        self._followers: weakref.WeakValueDictionary[str, Follower] = weakref.WeakValueDictionary()

    @contextmanager
    def call(self, method: str, metadata: Mapping[str, Any]) -> Iterator[None]:
        facts, code, start = {"rpc.system.name": "grpc", "rpc.method": method}, "CANCELLED", time.monotonic()
        parent = self._propagator.extract(metadata, Context())
        # An exception's text can quote a prompt.
        with self._tracer.start_as_current_span(
            method, parent, SpanKind.SERVER, facts, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield
                code = "OK"
            except Exception as error:
                cause = first_cause(error)
                code = code_pb2.Code.Name(cause.code) if isinstance(cause, SandlotError) else "INTERNAL"
                span.set_attribute(
                    "sandlot.error.reason", cause.reason if isinstance(cause, SandlotError) else code
                )
                raise
            finally:
                facts["rpc.response.status_code"] = code
                if code in _OUR_FAULTS:
                    facts["error.type"] = code
                    span.set_status(StatusCode.ERROR)
                span.set_attributes(facts)
                self._instruments.call.record(time.monotonic() - start, facts)

    def follow(self, session: pb.Session) -> Callable[[pb.Event], None]:
        if session.id.startswith(DRAFT_PREFIX):
            return super().follow(session)
        follower = Follower(session, self._tracer, self._instruments, self._include_content, self._followers)
        self._followers[session.id] = follower
        return follower.see

    def count_warm(self, profile: str, *, hit: bool) -> None:
        self._instruments.warm.add(
            1, {"sandlot.profile": profile, "sandlot.warm.result": "hit" if hit else "miss"}
        )

    def _count_sessions(self, _: CallbackOptions) -> Iterable[Observation]:
        """Runs in an exporter's thread, so it works on a copy."""
        followers = filter(None, (reference() for reference in self._followers.valuerefs()))
        counts = Counter(follower.session.state for follower in followers)
        return [
            Observation(counts[state], {"sandlot.session.state": name})
            for name, state in pb.Session.State.items()
            if state not in (pb.Session.STATE_UNSPECIFIED, pb.Session.SUSPENDED)
        ]
