"""COSOC, Figure 12: SOC's β at the smallest shot, and its α at the largest with β at 0.8."""

from experiments.common.figures import compared, panels
from experiments.common.study import Argv, Study, flags, launch
from fsljax.evaluation import mean_and_interval

VALUES = (0.2, 0.4, 0.6, 0.8, 0.9, 1.0)


def main(argv: Argv = None) -> None:
    study = Study("alpha_beta", flags(__doc__, backbone=True), argv)
    target, shots = study.target(study.backbone("cosoc")), study.protocol.shots
    (figure, axes), tables = panels(2), []
    for panel, name, shot in zip(axes, ("beta", "alpha"), (min(shots), max(shots)), strict=True):
        scores = study.score(target, {f"{name}={v}": f"soc:{name}={v}" for v in VALUES}, shots=(shot,))
        paper = scores[default := f"{name}=0.8"][shot]
        tables += compared(scores, [(row, default) for row in scores if row != default])
        gains, halves = zip(*(mean_and_interval(row[shot] - paper) for row in scores.values()), strict=True)
        panel.errorbar(VALUES, gains, halves, marker="o")
        panel.set(title=f"{shot}-shot", xlabel=name, ylabel=f"points gained over {default}")
    study.write(tables, figure)


if __name__ == "__main__":
    launch(main)
