"""`cog-llm chat`, through a real pseudo-terminal and through pipes."""

import asyncio
import contextlib
import io
import os
import re
import signal
import stat
import subprocess
import sys
import termios

import pexpect
import pytest
from pexpect.fdpexpect import fdspawn

from cog_llm.cli import main
from cog_llm.cli.chat.screen import TextPrinter, escape_logs
from cog_llm.system.log import logger
from cog_llm.system.net import free_port

from .server.test_openai_edges import serve  # noqa: F401 - a fixture
from .support.processes import COMMAND, STUB, descendants, eventually, is_alive, run_cli
from .support.scripted_triton import HANG, event
from .support.speaker import Speaker
from .support.tiny_tokenizer import CHAT_TEMPLATE, write_model, write_tokenizer

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x1b\r"
READY = "\x1b[?2004h"  # the line editor has taken the terminal, and asks for bracketed pastes


class Terminal:
    def __init__(self, *arguments):
        environ = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PROMPT_TOOLKIT_NO_CPR": "1"}
        # pexpect's own spawn runs Python in a fork, which is not safe once OpenVINO is loaded.
        ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *COMMAND, "chat", *map(str, arguments)],
            env=environ,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)
        self.child = fdspawn(ours, encoding="utf-8", timeout=200, use_poll=True)
        self.child.delaybeforesend = None

    async def until(self, text=READY):
        """What was written before it."""
        await asyncio.to_thread(self.child.expect_exact, text)
        return self.child.before

    async def type(self, keys, until=READY):
        self.child.send(keys)
        return await self.until(until)

    async def status(self):
        await self.until(pexpect.EOF)
        return await asyncio.to_thread(self.process.wait)

    def close(self):
        self.child.close()
        self.process.kill()
        self.process.wait()


def terminal(*arguments):
    return contextlib.closing(Terminal(*arguments))


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "cog-llm" / "chat-history"


@pytest.fixture
def model(triton, tokenizers):
    return Speaker(triton, tokenizers["byte-fallback"])


@pytest.mark.slow
async def test_a_chat_with_a_server(serve, triton, model, history):  # noqa: F811
    async with serve(api_key="sésame") as http:
        with terminal(http.base_url, "-i", "temperature=0.5") as screen:
            await screen.until()
            assert "did not accept" in await screen.type("wrong\r")
            assert "sésame" not in await screen.type("sésame\r", "Talking to")
            await screen.until()

            model.says("Blue 🌈.")
            shown = await screen.type(f"hy{CTRL_A}W\x05?{LEFT} so{ALT_ENTER}x\r")
            assert re.search(r"Blue 🌈\.\r\n.*\[\d+ tokens; \d+\.\d tokens/s\]", shown)
            assert model.heard == "user:Why so\nx?|assistant:"
            assert model.request["temperature"] == 0.5
            await screen.type("/new\r")

            model.says("One,", HANG)
            await screen.type("Count\r", "One,")
            assert "[stopped; " in await screen.type(CTRL_C)
            await eventually(lambda: triton.open_streams == 0)
            assert "Ctrl-D" in await screen.type(CTRL_C)
            await screen.type(f"never sent{CTRL_C}")

            model.says("Two.")
            await screen.type(f"{UP}\r")
            assert model.heard == "user:Count|assistant:One,|user:Count|assistant:"
            for command in ("/system Be brief.", "/set top_k 3", "/unset temperature", "/retry"):
                await screen.type(f"{command}\r")
            assert model.heard == "system:Be brief.|user:Count|assistant:One,|user:Count|assistant:"
            assert (model.request["temperature"], model.request["runtime_top_k"]) == (1, 3)

            for line, words in [
                ("/set temperature=hot", "E1100"),
                ("/set temprature=1", "Did you mean 'temperature'?"),
                ("/set tools=[]", "Unknown input 'tools'"),
                ("/rety", "Unknown command"),
                ("/new chat", "takes nothing"),
                ("/set", 'top_k=3, system_prompt="Be brief."'),
                ("/help", "Ctrl-C stops a reply"),
            ]:
                assert words in await screen.type(f"{line}\r")
            for command in ("/new", "/system", '/set json_schema={"type": "object"}'):
                await screen.type(f"{command}\r")
            assert "E1103" in await screen.type("Refused\r")
            await screen.type("/unset json_schema\r")

            model.says("\x1b]0;title\x07\x1b[2J\x9b1m\rA\r\nB", event({"error": "\x1b[2J"}))
            shown = await screen.type("\x1b[200~/etc/hosts\nis what?\x1b[201~\r")
            assert model.heard == "user:/etc/hosts\nis what?|assistant:"
            assert r"\x1b]0;title\x07\x1b[2J\x9b1m\rA" "\r\nB\r\n" in shown
            assert "E2100" in shown
            assert "\x1b[2J" not in shown
            screen.child.send(CTRL_D)
            assert await screen.status() == 0

        saved = history.read_text()
        assert "Count" in saved
        assert "sésame" not in saved
        assert stat.S_IMODE(history.stat().st_mode) == 0o600
        with terminal(f"{http.base_url}/v1/", "--api-key", "sésame") as screen:
            await screen.until()
            model.says("Again", HANG)
            await screen.type(f"{UP}\r", "Again")
            assert model.heard == "user:/etc/hosts\nis what?|assistant:"
            screen.process.send_signal(signal.SIGTERM)
            assert await screen.status() == 128 + signal.SIGTERM


@pytest.mark.slow
async def test_ctrl_c_spares_the_engine_that_the_command_started(tiny_model, history):
    flags = ("-i", "regex=z{9}", "--log-prompts", "true", "--no-history")
    with terminal("--model", tiny_model, *flags) as screen:
        await screen.until()
        engine = descendants(screen.process.pid)
        (stub,) = descendants(screen.process.pid, STUB)
        stub.suspend()  # so that the reply cannot end first
        await screen.type("Go\r", "<|assistant|>")
        assert "[stopped; no answer" in await screen.type(CTRL_C)
        stub.resume()
        await screen.type("/set max_tokens=3\r")
        assert re.search(r"zzz\r\n.*token limit; 3 tokens", await screen.type("/retry\r"))
        assert {is_alive(process) for process in engine} == {True}
        screen.child.send("/quit\r")
        assert await screen.status() == 0
    await eventually(lambda: not any(map(is_alive, engine)))
    assert not history.exists()


@pytest.mark.slow
async def test_in_a_pipe_only_answers_go_to_stdout_and_an_error_ends_it(serve, model, tmp_path):  # noqa: F811
    folder = write_tokenizer(write_model(tmp_path / "thinker"), CHAT_TEMPLATE + "{# </think> #}")
    async with serve(model=folder, api_key="k") as http:
        model.says("<think>\nHm.\n</think>\n\nFour.")
        lines = "\ufeffOne\r\n\r\n /two\r\n/oops\r\nThree"
        result = await asyncio.to_thread(
            run_cli, "chat", http.base_url, input=lines, env={"COG_LLM_API_KEY": "k"}
        )
    assert (result.returncode, result.stdout) == (2, "Four.\nFour.\n")
    assert result.stderr.count("Thinking...\nHm.\n") == 2
    assert "E1100" in result.stderr
    assert re.fullmatch(r"user:One\|assistant:.*Four\.\|user: */two\|assistant:", model.heard, re.S)


async def test_what_cannot_work_is_refused(serve, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(asyncio.SelectorEventLoop, "add_signal_handler", lambda *_: None)
    async with serve(api_key="k") as http:
        url = str(http.base_url)
        for arguments, words in [
            ([url], "E1010"),
            ([url, "--api-key", "k", "--model", "other"], "E1301"),
            ([f"{url}/elsewhere", "--api-key", "k"], "E1019"),
            ([f"127.0.0.1:{free_port()}"], "E1019"),
            ([url, "--precision", "int8"], "--precision cannot change a running server"),
            (["org/model"], "give --model"),
            (["-i", "top_p=2"], "E1100"),
            (["--temperature", "0"], "Inputs go as -i name=value"),
        ]:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
            assert await asyncio.to_thread(main, ["chat", *arguments]) == 2
            assert words in capsys.readouterr().err


def test_no_control_character_reaches_the_screen_however_it_is_split(caplog):
    text = "".join(map(chr, range(0xA0))) + "\u202e\r\r\né"
    for cut in range(len(text)):
        screen = io.StringIO()
        printer = TextPrinter(screen)
        for piece in (text[:cut], text[cut:]):
            printer.add(piece)
        printer.end_line()
        assert screen.getvalue().endswith("\\x9f\\u202e\\r\né\n")
        assert {c for c in screen.getvalue() if not c.isprintable()} == {"\t", "\n"}
    with escape_logs():
        logger.warning("It said %s", "100% \x1b[2J")
    assert caplog.messages == [r"It said 100% \x1b[2J"]
