"""The part of the CPU engine that runs inside Triton's Python stub."""

from ....system.telemetry import switch_off_telemetry

switch_off_telemetry()
