"""What a cold start does while the weights download.

The process that fetches them first copies the model's small files to a folder of ours: a preview.
The engine and the tokenizer start on that. It is a guess, and unverified, so nothing that fails on
it is reported, and nothing is kept unless the real model turns out the same.
"""

import asyncio
import contextlib
from dataclasses import replace

from ..config import Settings
from ..config.packed import with_packed
from ..engines.base import Engine
from ..engines.placement import Share
from ..engines.registry import LAUNCHABLE, SERVERS
from ..errors import CogLLMError
from ..supervisor.engine_process import EngineProcess
from ..system.process import RunFolder
from ..system.tasks import in_background, in_daemon_thread
from ..system.timeline import current_timeline
from ..text.chat_template.renderer import ChatRenderer
from ..text.tokenizer import from_transformers
from ..weights.cache import Cache
from ..weights.external_references import check_holds_only_data
from ..weights.manifest import packed_settings
from ..weights.model import Kind, Model, have_same_small_files, small_files
from .engine_choice import choose_engine
from .model_setup import load_chat
from .resolve import compile_cache


class EarlyStart:
    """The servers and the tokenizer that were started on a preview."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._run_folder = RunFolder()
        self.folder = self._run_folder.path / "preview"
        self._preview: Model | None = None
        self._processes: list[EngineProcess] = []
        self._launching: asyncio.Task[None] | None = None
        self._chat: asyncio.Task[ChatRenderer | None] | None = None
        self._doing = ""
        in_daemon_thread(lambda: from_transformers("AutoTokenizer"))  # a preview may never come

    def begin(self) -> None:
        """Start on the preview, now that `folder` has it."""
        self._launching = asyncio.create_task(self._launch())

    async def _launch(self) -> None:
        with contextlib.suppress(CogLLMError, OSError):
            preview = self._preview = await asyncio.to_thread(self._read_preview)
            settings = with_packed(self._settings, preview.settings)
            if not settings.tokenizer:
                self._chat = asyncio.create_task(
                    in_background(lambda: load_chat(preview, settings))
                )
            engine = await asyncio.to_thread(_engine_for, preview, settings)
            if engine:
                self._doing = f"starting {engine.name}"
                current_timeline().begin(self._doing)
                for share in engine.shares or [Share()]:
                    self._processes.append(EngineProcess(engine, None, share))

    def _read_preview(self) -> Model:
        folder = self.folder
        kind = Kind.of(folder, small_files(folder))
        preview = Model("the model", kind, folder, folder, settings=packed_settings(folder))
        check_holds_only_data(preview)
        engine = "" if self._settings.engine_url else choose_engine(self._settings, kind)
        cache = Cache(self._settings.cache_root)
        compiled = compile_cache(engine, self._settings, cache) if engine in SERVERS else None
        return replace(
            preview, engine=engine, compile_cache=compiled, holds=cache.holds, is_preview=True
        )

    async def processes(self) -> list[EngineProcess]:
        """Return the servers that wait for the weights, one for each replica, if any do."""
        if self._launching:
            await self._launching
        current_timeline().end(self._doing)
        return self._processes

    async def chat_for(self, model: Model) -> ChatRenderer | None:
        """Return the chat that was loaded from the preview, if it is the model's too."""
        await self.processes()
        if not (self._preview and self._chat):
            return None
        with contextlib.suppress(CogLLMError):
            chat = await self._chat
            is_alike = (model.kind, model.settings) == (self._preview.kind, self._preview.settings)
            if is_alike and await asyncio.to_thread(
                have_same_small_files, self.folder, model.tokenizer_folder
            ):
                return chat
        return None

    async def close(self, *, keeps_processes: bool) -> None:
        """Remove the preview. Unless replicas have taken the servers, stop those too."""
        tasks = [task for task in (self._launching, self._chat) if task]
        for task in tasks:
            task.cancel()
        stops = [] if keeps_processes else [process.stop() for process in self._processes]
        try:
            await asyncio.gather(*tasks, *stops, return_exceptions=True)
        finally:
            self._run_folder.remove()
            if self._preview:
                self._preview.release()


def _engine_for(preview: Model, settings: Settings) -> Engine | None:
    return LAUNCHABLE[preview.engine].for_preview(preview, settings) if preview.engine else None
