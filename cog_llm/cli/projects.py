"""The predictor of the working folder, for the commands that run one."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.settings import SETTINGS
from ..config.variables import PREFIX
from ..system.log import logger

if TYPE_CHECKING:
    from ..cog.project import Project


def open_project(arguments: argparse.Namespace) -> "Project":
    from ..cog.project import Project

    project = Project.load(Path.cwd())
    logger.info("Predictor: %s", project)
    flags = {name: getattr(arguments, name, None) for name in ("config", *SETTINGS)}
    if not project.takes_settings and (given := [n for n in flags if flags[n] is not None]):
        os.environ.update({PREFIX + name.upper(): flags[name] for name in given})
        logger.warning(
            "It starts its model in its own way, so %s can reach it only as %s variables.",
            ", ".join(f"--{name.replace('_', '-')}" for name in given),
            PREFIX,
        )
    return project
