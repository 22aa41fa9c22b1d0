"""Loading the working folder's predictor, for the commands that run one."""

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
    """Load the predictor. One that starts its own model gets the flags as variables."""
    from ..cog.project import Project

    project = Project.load(Path.cwd())
    logger.info("Predictor: %s", project)
    flags = vars(arguments)
    given = [name for name in ("config", *SETTINGS) if flags.get(name) is not None]
    if given and not project.takes_settings:
        os.environ.update({PREFIX + name.upper(): flags[name] for name in given})
        logger.warning(
            "It starts its model in its own way, so %s can reach it only as %s variables.",
            ", ".join(f"--{name.replace('_', '-')}" for name in given),
            PREFIX,
        )
    return project
