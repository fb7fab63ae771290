"""Runs several configs as one sweep: checks them all, and then trains or resumes each in turn."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from fsljax import pipeline
from fsljax.config import Config
from fsljax.core import sharding
from fsljax.core.errors import StorageError, UserError
from fsljax.core.user_code import is_ours
from fsljax.pipeline import stages
from fsljax.pipeline.checks import check_config, check_data
from fsljax.pipeline.default_folder import default_folder
from fsljax.runs import first_backbone, origin
from fsljax.runs.folder import Run, fixed_settings

logger = logging.getLogger(__name__)


class Combination(NamedTuple):
    """One choice of a value for each swept setting."""

    label: str  # The chosen values, for messages.
    config: Config
    recipe: Config  # The config before its overrides.


@dataclasses.dataclass
class SweepOutcome:
    """What a sweep has made, and what it has not."""

    results_files: list[epath.Path] = dataclasses.field(default_factory=list)  # Only the leader lists them.
    failures: dict[str, UserError] = dataclasses.field(default_factory=dict)  # By the combination's label.


def run_sweep(
    combinations: Sequence[Combination], workdir: epath.PathLike, train: bool = True
) -> SweepOutcome:
    """Trains and evaluates every combination, or with `train=False` only evaluates existing runs.

    `workdir` is the parent of the runs' folders or, in a sweep over evaluation settings, an existing run.
    A run that fails, as when its loss diverges, does not stop the others.
    """
    datasets = stages.DataCache()
    for combination in combinations:
        with _naming(combination):
            check_config(combination.config)
    combinations = _in_one_precision(combinations)
    folders = _choose_folders(combinations, workdir, datasets)
    _check_inputs(combinations, folders, datasets, train)

    distinct = list({folder.folder: folder for folder in folders}.values())
    outcome = SweepOutcome()
    for number, (combination, folder) in enumerate(zip(combinations, folders, strict=True), 1):
        logger.info("\nSweep:   %d of %d, %s", number, len(combinations), combination.label)
        try:
            if train:
                content = pipeline.run(combination.config, folder.folder, others=distinct, datasets=datasets)
            else:
                content = pipeline.evaluate_run(combination.config, folder.folder, datasets=datasets)
        except StorageError:
            raise  # A full disk or an outage would stop the other runs too.
        except UserError as error:
            logger.warning("%s The sweep goes on without this run.", error)
            outcome.failures[combination.label] = error
        else:
            if sharding.is_leader():
                outcome.results_files.append(folder.results_file(content["made_from"]))
    return outcome


@contextlib.contextmanager
def _naming(combination: Combination) -> Iterator[None]:
    """Adds the combination's values to the message of a user's mistake."""
    try:
        yield
    except StorageError:
        raise
    except UserError as error:
        raise UserError(f"With {combination.label}: {error}") from error


def _in_one_precision(combinations: Sequence[Combination]) -> Sequence[Combination]:
    """Sets "auto" to float32 on a CPU if the sweep compares a user's objective with ours.

    A user's objective always trains in float32 there, while ours might take bfloat16.
    """
    ours = {is_ours(stage.objective) for each in combinations for stage in each.config.stages().values()}
    if sharding.on_accelerator() or len(ours) < 2:
        return combinations
    return [
        each._replace(config=dataclasses.replace(each.config, precision="float32"))
        if each.config.precision == "auto"
        else each
        for each in combinations
    ]


def _choose_folders(
    combinations: Sequence[Combination], workdir: epath.PathLike, datasets: stages.DataCache
) -> list[Run]:
    """Returns each combination's run. Those that differ only in their evaluation share one."""
    if sharding.broadcast_from_leader(Run(workdir).exists()):
        return [Run(workdir)] * len(combinations)
    by_training: dict[str, Run] = {}
    folders = []
    for combination in combinations:
        config = combination.config
        training = json.dumps([fixed_settings(config), config.data.path])
        if training not in by_training:
            reserved = [run.folder for run in by_training.values()]
            with _naming(combination):
                by_training[training] = default_folder(
                    config, combination.recipe, datasets, workdir, reserved
                )
        folders.append(by_training[training])
    return folders


def _check_inputs(
    combinations: Sequence[Combination], folders: Sequence[Run], datasets: stages.DataCache, train: bool
) -> None:
    """Raises `UserError` unless each combination suits its folder, its data and its initial weights."""
    first_configs: dict[epath.Path, Config] = {}  # The config that creates each run, and so splits its data.
    checked: list[Config] = []
    for combination, folder in zip(combinations, folders, strict=True):
        config = combination.config
        first = first_configs.setdefault(folder.folder, config)
        with _naming(combination):
            if train:
                folder.check_config(config)
            else:
                pipeline.check_evaluable(config, folder)
            # A seed cannot make a combination invalid, so the slower checks need only one of the seeds.
            if (unseeded := dataclasses.replace(config, seed=0)) in checked:
                continue
            checked.append(unseeded)
            data, backbone = datasets.open(first, folder), first_backbone(config, folder)
            record = data.describe() | origin(config, folder)
            folder.check_data(record)
            check_data(config, data, backbone, record)
            if train and config is first:
                stages.trace_own_objectives(config, backbone, data)
