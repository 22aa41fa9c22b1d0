"""Dividing the machine's GPUs or cores among replicas."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import WorldSizeMismatch
from ..system.log import logger
from ..system.machine import cpu_quota
from .gpus import visible_gpus


@dataclass(frozen=True, slots=True)
class Share:
    """The GPUs or the cores of one replica."""

    gpus: Sequence[str] = ()
    cores: Sequence[int] = ()


def core_shares(replicas: int) -> list[Share]:
    """Divide the cores among the replicas. A lone replica needs no share."""
    cores = sorted(os.sched_getaffinity(0))
    if replicas == 1:
        return []
    if len(cores) < replicas:
        logger.warning("%d replicas share %d cores, which slows them all.", replicas, len(cores))
        return [Share(cores=[cores[index % len(cores)]]) for index in range(replicas)]
    size = len(cores) // replicas
    return [Share(cores=cores[index * size :][:size]) for index in range(replicas)]


def gpu_shares(replicas: int, world_size: int, devices: Sequence[str] = ()) -> list[Share]:
    """Divide the GPUs among the replicas, or the cores on a machine without any."""
    if replicas == 1:
        return []
    devices = devices or visible_gpus()
    if not devices:
        return core_shares(replicas)
    if len(devices) < replicas * world_size:
        raise WorldSizeMismatch(
            f"{replicas} replicas of {world_size} GPUs each need {replicas * world_size}, and "
            f"{len(devices)} can be seen. Lower replicas or world_size."
        )
    return [Share(devices[index * world_size :][:world_size]) for index in range(replicas)]


def threads_each(shares: Sequence[Share]) -> int | None:
    """Return the threads for one replica, or None if it has the whole machine."""
    quota = cpu_quota()
    if quota:
        return max(quota // (len(shares) or 1), 1)
    return (len(shares[0].cores) or None) if shares else None
