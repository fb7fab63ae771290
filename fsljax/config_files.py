"""Finds a config file, and calls its `get_config` with the right preset."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from pathlib import Path

import fsljax
import fsljax.training.objectives  # A config may name any of them.
from fsljax.config import Config
from fsljax.core import settings
from fsljax.core.errors import UserError
from fsljax.core.plugins import load_plugin
from fsljax.core.user_code import mistakes_in


def shipped() -> dict[str, Path]:
    """Returns the shipped config files by name.

    They lie inside the package in a wheel, and beside it in a checkout.
    """
    package = Path(fsljax.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}


def load_config(spec: str, overrides: dict[str, str] | None = None) -> Config:
    """Loads a config, and applies `overrides`, which map dotted names to values as text.

    `spec` is a file or the name of a shipped config, optionally followed by `:preset`.
    """
    name, _, preset = spec.partition(":")
    if preset and not takes_preset(name):
        raise UserError(f"{name} has no presets: its get_config takes no argument.")
    get_config = _get_config(name)
    required = [p for p in inspect.signature(get_config).parameters.values() if p.default is p.empty]
    with mistakes_in(_find(name).resolve(), passing=UserError):
        config = get_config(preset or "demo") if preset or required else get_config()
    if not isinstance(config, Config):
        raise UserError(f"The get_config of {name} must return an fsljax.config.Config.")
    return with_overrides(config, overrides or {})


def takes_preset(name: str) -> bool:
    """Returns whether the config's `get_config` takes an argument."""
    return bool(inspect.signature(_get_config(name)).parameters)


def _find(name: str) -> Path:
    file = Path(name) if Path(name).is_file() else shipped().get(re.sub(r"^configs/|\.py$", "", name))
    if file is None:
        raise UserError(f"There is no config {name!r}. Give a file, or one of: {', '.join(shipped())}.")
    return file


def _get_config(name: str) -> Callable[..., object]:
    file = _find(name)
    if file.suffix != ".py" or "get_config" not in (defined := vars(load_plugin(file))):
        raise UserError(f"{file} must be a Python file that defines get_config(preset).")
    return defined["get_config"]


def with_overrides(config: Config, overrides: dict[str, str]) -> Config:
    """Returns a checked copy of `config` with `overrides` applied."""
    config = settings.checked(config)
    # Shorter paths go first, so that choosing an objective does not reset that objective's overrides.
    for path, text in sorted(overrides.items(), key=lambda item: item[0].removesuffix(".name").count(".")):
        settings.override(config, path, text)
        stage, _, field = path.partition(".")
        # `steps` takes precedence over `epochs`, so a preset's steps must be cleared.
        if field == "epochs" and f"{stage}.steps" not in overrides:
            setattr(config, stage, dataclasses.replace(getattr(config, stage), steps=0))
    return config
