"""Running a command, or preparing weights, without the cost of a new process."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from cog_llm.cli import main
from cog_llm.config import load_settings
from cog_llm.loading.resolve import resolve_model
from cog_llm.system.log import logger
from cog_llm.weights.cache import Cache, storage_errors


def call_cli(*arguments, env=None):
    """Do as `run_cli`, in this process. An async test cannot call it."""
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    stderr = io.StringIO()
    modules = dict(sys.modules)
    with (
        mock.patch.dict(os.environ, env or {}),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.multiple(logger, handlers=[], propagate=True),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        code = main(list(map(str, arguments)))
    _forget_project_modules(modules)
    output = stdout.buffer.getvalue().decode()
    return subprocess.CompletedProcess(arguments, code, output, stderr.getvalue())


def _forget_project_modules(before):
    """Unload the working folder's modules, since another test's may have the same names."""
    folder = f"{Path.cwd()}{os.sep}"
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder):
            del sys.modules[name]
            if name in before:
                sys.modules[name] = before[name]


def resolve(model, *, may_build=True, **settings):
    """Return the model as a start's child process prepares it, with the cache in ./cache."""
    settings = load_settings({"model": model, "cache_dir": "cache"} | settings)
    with storage_errors(settings.cache_root):
        return resolve_model(settings, Cache(settings.cache_root, may_build=may_build))
