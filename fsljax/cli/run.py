"""The command `fsljax run`, which trains and evaluates from a config."""

import argparse
import re
import sys
from typing import TYPE_CHECKING

from fsljax.cli import process, sweep
from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from etils import epath

    from fsljax.config import Config
    from fsljax.pipeline.sweep import Combination

_PREEMPTED = 143  # As if SIGTERM had killed the process, so that a launcher knows to start it again.
_OBJECTIVE_SETTING = re.compile(r"(pretrain|train)\.objective\.(?!name$).+")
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
    parser.add_argument(
        "--workdir", metavar="RUN", help="the run's folder, or the parent of a sweep's (default: under runs/)"
    )
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="run each value of a setting, as in seed=0,1,2, or each recipe, as in config=cosine,cosoc, and "
        "print one table. Repeat it for every combination. Put a value that has commas in brackets: "
        "'backbone.widths=(8,16),(16,32)'",
    )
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
    choices = sweep.combinations(args.sweep, fixed=[*overrides, sweep.CONFIG] if args.config else overrides)
    if not (args.config or args.workdir or sweep.CONFIG in choices[0]):
        raise UserError("Give a --config, such as --config cosoc, or the --workdir of an earlier run.")
    if args.sweep and args.mode == "check":
        raise UserError("--mode check estimates the cost of one run. Leave out --sweep.")
    process.start(args)

    from fsljax.core import preemption

    try:
        return _run_sweep(args, overrides, choices) if args.sweep else _run_one(args, overrides)
    except preemption.Preempted:
        saved = "" if args.mode == "check" else ", with the work saved. The same command resumes"
        print(f"fsljax: stopped on a signal{saved}.", file=sys.stderr)
        return _PREEMPTED


def _run_one(args: argparse.Namespace, overrides: dict[str, str]) -> int:
    from fsljax import pipeline
    from fsljax.core import sharding
    from fsljax.pipeline import rehearsal
    from fsljax.pipeline.default_folder import default_folder, folder_to_evaluate
    from fsljax.pipeline.stages import DataCache
    from fsljax.report.table import evaluation_text

    datasets, workdir = DataCache(), args.workdir
    if args.mode == "eval" and not workdir:
        config, recipe = _config_from_flags(args, args.config, overrides)
        workdir = folder_to_evaluate(config, recipe, datasets).folder
    if args.mode == "eval" or not args.config:
        config = _config_from_run(workdir, args.config, overrides)
    else:
        config, recipe = _config_from_flags(args, args.config, overrides)
        if not args.print_config:
            workdir = workdir or default_folder(config, recipe, datasets).folder
            _require_data(args, config, overrides, workdir)
    if args.print_config:
        print(_as_flags(config))
        return 0
    if args.mode == "check":
        text = rehearsal.table(rehearsal.rehearse(config, workdir))
    else:
        work = pipeline.evaluate_run if args.mode == "eval" else pipeline.run
        text = evaluation_text(work(config, workdir, datasets=datasets)["results"])
    if sharding.is_leader():
        print(text)
    return 0


def _run_sweep(args: argparse.Namespace, overrides: dict[str, str], choices: list[dict[str, str]]) -> int:
    from fsljax.pipeline.default_folder import PARENT
    from fsljax.pipeline.sweep import run_sweep
    from fsljax.report.table import FORMATS, read_entries, tabulate

    combinations = _combinations(args, overrides, choices)
    if args.print_config:
        print("\n\n".join(f"# {each.label}\n{_as_flags(each.config)}" for each in combinations))
        return 0
    workdir = args.workdir or PARENT
    for each in combinations:
        _require_data(args, each.config, overrides | choices[0], workdir)
    outcome = run_sweep(combinations, workdir, train=args.mode == "train")
    if files := [str(file) for file in dict.fromkeys(outcome.results_files)]:
        print(FORMATS["markdown"](tabulate(read_entries(files))))
    if outcome.failures:
        listing = "\n".join(f"With {label}: {error}" for label, error in outcome.failures.items())
        raise UserError(f"{len(outcome.failures)} of the sweep's {len(combinations)} runs failed.\n{listing}")
    return 0


def _combinations(
    args: argparse.Namespace, overrides: dict[str, str], choices: list[dict[str, str]]
) -> list["Combination"]:
    """Returns the config of each choice of the swept values, leaving out those that repeat an earlier one.

    A setting of an objective applies to those of the swept objectives that have it.
    """
    from fsljax.core import settings
    from fsljax.pipeline.sweep import Combination
    from fsljax.runs import Run

    def load(spec: str | None, given: dict[str, str]) -> tuple["Config", "Config"]:
        if spec and not (args.mode == "eval" and args.workdir and Run(args.workdir).exists()):
            return _config_from_flags(args, spec, given)
        config = _config_from_run(args.workdir, spec, given)
        return config, config

    combinations: list[Combination] = []
    unused = {key for key in overrides | choices[0] if _OBJECTIVE_SETTING.fullmatch(key)}
    of_objectives = frozenset(unused)
    for choice in choices:
        given = overrides | choice
        spec = given.pop(sweep.CONFIG, args.config)
        plain, _ = load(spec, settings.without(given, of_objectives))
        inapplicable = of_objectives - settings.flatten(settings.to_dict(plain)).keys()
        unused &= inapplicable
        if choice is choices[-1]:  # A setting that no objective has is a mistake, which loading it names.
            inapplicable -= unused
        config, recipe = load(spec, settings.without(given, inapplicable))
        if all(config != each.config for each in combinations):
            label = " ".join(f"{key}={value}" for key, value in choice.items() if key not in inapplicable)
            combinations.append(Combination(label=label, config=config, recipe=recipe))
    return combinations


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


def _as_flags(config: "Config") -> str:
    """Returns every setting as the flag that would set it, one on each line."""
    from fsljax.core import settings

    return "\n".join(f"--config.{k}={v!r}" for k, v in settings.flatten(settings.to_dict(config)).items())


def _config_from_flags(
    args: argparse.Namespace, spec: str, overrides: dict[str, str]
) -> tuple["Config", "Config"]:
    """Returns the config that `spec` names, first with the overrides and then without them."""
    from fsljax.config_files import load_config, takes_preset
    from fsljax.core import sharding

    real_data = overrides.get("data.path", "scenes").partition(":")[0] != "scenes"
    if ":" not in spec and real_data and takes_preset(spec):
        if not (args.print_config or args.mode != "train" or sharding.on_accelerator()):
            raise UserError(
                "With --data the default preset is `paper`, which would take months without an accelerator. "
                f"Name one: {spec}:small, :conv4 and :finetune suit a laptop. {spec}:paper runs it anyway."
            )
        spec += ":paper"
    return load_config(spec, overrides), load_config(spec)


def _require_data(
    args: argparse.Namespace, config: "Config", overrides: dict[str, str], workdir: "epath.PathLike"
) -> None:
    """Refuses to start a benchmark's recipe on the synthetic scenes, unless the user has asked for them."""
    from fsljax.config import DataConfig
    from fsljax.presets import PUBLISHED, data_is_missing
    from fsljax.runs import Run

    forgotten = "data.path" not in overrides and config.data.path == DataConfig().path
    if args.mode == "train" and forgotten and config.preset in PUBLISHED and not Run(workdir).exists():
        raise data_is_missing(config.preset)


def _config_from_run(workdir: "epath.PathLike", spec: str | None, overrides: dict[str, str]) -> "Config":
    """Returns the config that an existing run has stored, with the overrides. `spec` must be its recipe."""
    from fsljax.config_files import load_config, with_overrides
    from fsljax.runs import Run

    config = Run(workdir).config()
    if spec:
        named = load_config(spec)
        if named.name != config.name or (":" in spec and named.preset != config.preset):
            raise UserError(f"{workdir} was made by {config.name}:{config.preset}, not by {spec}.")
    return with_overrides(config, overrides)
