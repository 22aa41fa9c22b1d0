"""The settings as flags: which of them each command uses, and how `--help` lists them."""

import argparse

from ..config.packed import PACKED_SETTINGS
from ..config.settings import SETTINGS, Group
from ..system.log import logger


def _in_groups(*groups: Group) -> set[str]:
    return {name for name, setting in SETTINGS.items() if setting.group in groups}


_TO_RUN_A_MODEL = _in_groups(Group.MODEL, Group.ENGINE, Group.PROMPTS, Group.LOAD, Group.LOGGING)
_TO_PACK = {
    *_in_groups(Group.MODEL) - {"model"},  # which is the positional argument
    *PACKED_SETTINGS,
    *("engine", "engine_executable", "log_level"),
    *("system_prompt", "defaults"),  # for the `init` command that it prints
}

# The settings that each command uses. `config` stands for the flag that names the file.
USED_BY = {
    "predict": {"config", *_TO_RUN_A_MODEL},
    "chat": {"config", *_TO_RUN_A_MODEL, "api_key", "served_model_name"},
    "init": SETTINGS.keys() - {"api_key"},  # it writes them to the project's config
    "serve": {"config", *SETTINGS},
    "batch": {"config", *_TO_RUN_A_MODEL, "served_model_name", "reasoning_format"},
    "pack": {"config", *_TO_PACK},
    "warm": {"config", *_TO_RUN_A_MODEL},
    "doctor": {"config", *_TO_RUN_A_MODEL},
    "cache": {"config", "cache_dir", "model", "log_level"},
}
# Where a setting means something else to one command.
_OWN_HELP = {
    ("chat", "model"): "the model to start, as for `serve`; with a URL, one of the server's models",
    ("chat", "api_key"): "the key of the server at URL; a terminal asks for it if it is needed",
    ("cache", "model"): "the same as a NAME",
}
_ABOUT = (
    "Each flag below is also a key of config.yaml and a variable: --cache-dir is `cache_dir` and "
    "COG_LLM_CACHE_DIR. A flag beats a variable, which beats the file."
)
_ABOUT_IN_INIT = "Each flag below that you give is written to DIR/config.yaml."


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_setting_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add a flag for every setting, and list those that the command uses.

    The others are hidden and not refused, so that a script can give each command the same flags.
    """
    used = USED_BY[command]
    usage = parser.format_usage().removeprefix("usage: ").rstrip()
    parser.usage = f"{usage} [SETTINGS]"
    general = parser.add_argument_group("settings", _ABOUT if "config" in used else _ABOUT_IN_INIT)
    text = "the config file (default: ./config.yaml)" if "config" in used else argparse.SUPPRESS
    general.add_argument("--config", metavar="FILE", help=text)
    # argparse leaves out a group that shows nothing.
    groups = {group: parser.add_argument_group(f"{group.value} settings") for group in Group}
    for name, setting in SETTINGS.items():
        text = _help(command, name) if name in used else argparse.SUPPRESS
        groups[setting.group].add_argument(flag_of(name), metavar=setting.metavar, help=text)


def _help(command: str, name: str) -> str:
    if (command, name) in _OWN_HELP:
        return _OWN_HELP[command, name]
    setting = SETTINGS[name]
    if setting.default_text:
        return f"{setting.help} (default: {setting.default_text})"
    return setting.help


def warn_of_unused_flags(arguments: argparse.Namespace) -> None:
    for name in SETTINGS:
        if name not in USED_BY[arguments.command] and getattr(arguments, name) is not None:
            logger.warning("`cog-llm %s` does not use %s.", arguments.command, flag_of(name))
