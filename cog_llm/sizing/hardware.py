"""Replicate's hardware, the cheapest first. https://replicate.com/pricing"""

from dataclasses import dataclass

_MIB = 1 << 20


@dataclass(frozen=True, slots=True)
class Hardware:
    """One kind of machine."""

    name: str
    memory: int  # of each GPU as its driver reports it, or else of the machine
    gpus: int = 0
    caveat: str = ""


_L40S = 46068 * _MIB
_A100 = 81920 * _MIB
_BY_CONTRACT = "only by contract"

CPUS = (Hardware("cpu-small", 2 * 10**9), Hardware("cpu", 8 * 10**9))
# An H100 is faster than an A100 and no larger, so it is never the smallest that fits.
GPUS = (
    Hardware("gpu-t4", 15360 * _MIB, 1, "it has no bfloat16, which some families need"),
    Hardware("gpu-l40s", _L40S, 1),
    Hardware("gpu-a100-large", _A100, 1),
    Hardware("gpu-l40s-2x", _L40S, 2),
    Hardware("gpu-a100-large-2x", _A100, 2),
    Hardware("gpu-l40s-4x", _L40S, 4, _BY_CONTRACT),
    Hardware("gpu-a100-large-4x", _A100, 4, _BY_CONTRACT),
    Hardware("gpu-l40s-8x", _L40S, 8, _BY_CONTRACT),
    Hardware("gpu-a100-large-8x", _A100, 8, _BY_CONTRACT),
)
