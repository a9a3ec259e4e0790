"""Spans, metrics and logs. Only the OpenTelemetry API is imported, and with no SDK nothing is built."""
