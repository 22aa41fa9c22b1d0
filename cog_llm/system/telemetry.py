"""OpenVINO reports its use to an analytics service unless it is told not to before import."""

import os

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}


def switch_off_telemetry() -> None:
    os.environ.update(NO_TELEMETRY)
