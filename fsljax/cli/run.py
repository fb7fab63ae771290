"""`fsljax run`: train and evaluate from a config."""

import argparse
import sys
from typing import TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from fsljax.config import Config

_PREEMPTED = 143  # As if SIGTERM had killed the process, so that a launcher knows to start it again.
_EPILOG = """\
Any setting can be overridden, as in --config.seed=1 --config.eval.methods=proto,soc,tcpr.
--print-config lists them. `fsljax evaluate --help` lists the methods. The same command again resumes.
"""


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "train and evaluate from a config; the same as python -m fsljax.main"
    layout = argparse.RawDescriptionHelpFormatter
    parser = commands.add_parser(
        "run", help=about, description=about, epilog=_EPILOG, formatter_class=layout, allow_abbrev=False
    )
    parser.add_argument(
        "--config",
        metavar="FILE[:PRESET]",
        help="a file, or a shipped config such as cosoc or tcpr. Presets: demo (the default without --data), "
        "paper (the default with it), tiered, cifar, and for a laptop small, conv4 or finetune",
    )
    parser.add_argument(
        "--data", help="a data set's folder, tfds:NAME, or the synthetic scenes (the default)"
    )
    parser.add_argument("--workdir", metavar="RUN", help="the run's folder (default: under runs/)")
    parser.add_argument(
        "--mode",
        choices=("train", "eval", "check"),
        default="train",
        help="train (the default) trains and then evaluates; eval only evaluates an existing run; check "
        "tries a little of each stage to estimate time, memory and disk",
    )
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out images that cannot be read")
    parser.add_argument("--print-config", action="store_true", help="print every setting, and stop")
    add_layout_flags(parser)
    process.add_host_flags(parser)
    parser.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    overrides = _overrides(args.extra)
    if args.data is not None:
        overrides["data.path"] = args.data
    if args.skip_unreadable:
        overrides["data.skip_unreadable"] = "true"
    overrides |= {f"data.{name}": str(value) for name, value in layout_of(args).settings().items()}
    if not args.config and not args.workdir:
        raise UserError("Give a --config, such as --config cosoc, or the --workdir of an earlier run.")
    process.start(args)

    from fsljax import pipeline
    from fsljax.core import preemption, settings, sharding
    from fsljax.evaluation.results import table
    from fsljax.pipeline import rehearsal

    if args.mode == "eval" or not args.config:
        config, workdir = _config_from_run(args, overrides)
    else:
        config, workdir = _config_from_flags(args, overrides)
    if args.print_config:
        print("\n".join(f"--config.{k}={v!r}" for k, v in settings.flatten(settings.to_dict(config)).items()))
        return 0
    try:
        if args.mode == "check":
            text = rehearsal.table(rehearsal.rehearse(config, workdir))
        else:
            work = pipeline.evaluate_run if args.mode == "eval" else pipeline.run
            text = table(work(config, workdir)["results"])
    except preemption.Preempted:
        saved = "" if args.mode == "check" else ", with the work saved. The same command resumes"
        print(f"fsljax: stopped on a signal{saved}.", file=sys.stderr)
        return _PREEMPTED
    if sharding.is_leader():
        print(text)
    return 0


def _overrides(words: list[str]) -> dict[str, str]:
    """Parses `--config.NAME=VALUE` and `--config.NAME VALUE`. A flag with no value means true."""
    overrides, rest = {}, list(words)
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"Unknown argument {flag}. See --help; a setting is written --config.NAME=VALUE.")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        overrides[flag.removeprefix("--config.")] = value
    return overrides


def _config_from_flags(args: argparse.Namespace, overrides: dict[str, str]) -> tuple["Config", str]:
    """Returns the config that `--config` names, with the overrides, and the folder of its run."""
    from fsljax.config_files import load_config, takes_preset
    from fsljax.core import sharding

    spec = args.config
    real_data = overrides.get("data.path", "scenes").partition(":")[0] != "scenes"
    if ":" not in spec and real_data and takes_preset(spec):
        if not (args.print_config or args.mode != "train" or sharding.on_accelerator()):
            raise UserError(
                "With --data the default preset is `paper`, which would take months without an accelerator. "
                f"Name one: {spec}:small, :conv4 and :finetune suit a laptop. {spec}:paper runs it anyway."
            )
        spec += ":paper"
    config = load_config(spec, overrides)
    data = config.data.path.rstrip("/").rpartition("/")[2].replace(":", "-")
    return config, args.workdir or f"runs/{config.name}-{config.preset}-{data}-seed{config.seed}"


def _config_from_run(args: argparse.Namespace, overrides: dict[str, str]) -> tuple["Config", str]:
    """Returns the config that an existing run has stored, with the overrides, and the run's folder."""
    from fsljax.config_files import load_config, with_overrides
    from fsljax.runs import Run

    workdir = args.workdir or _config_from_flags(args, overrides)[1]
    config = Run(workdir).config()
    if args.config:
        named = load_config(args.config)
        if named.name != config.name or (":" in args.config and named.preset != config.preset):
            raise UserError(f"{workdir} was made by {config.name}:{config.preset}, not by {args.config}.")
    return with_overrides(config, overrides), workdir
