"""OpenTelemetry traces and metrics. Needs the `telemetry` extra."""
