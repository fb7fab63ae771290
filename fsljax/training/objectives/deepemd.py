"""DeepEMD (Zhang et al. 2020) on patches. As with the authors' default solver, the flow has no gradient."""

from dataclasses import dataclass
from typing import Annotated

from fsljax.config import ObjectiveConfig, TrainConfig
from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.core.settings import Between, Count
from fsljax.data.batches import Batch
from fsljax.learners import deepemd
from fsljax.models.layers import TrainContext
from fsljax.training.episodic import EpisodicConfig, episode_classification
from fsljax.training.objective import Metrics, Objective, Setup


@register("deepemd")
@dataclass
class DeepEmd(EpisodicConfig):
    shot: Count = 1
    queries: Count = 7
    crops: Annotated[int, Between(1, 100)] = 9
    # The sides of grids whose cells replace the random crops. For example, 2,3 gives thirteen cells.
    grids: tuple[Annotated[int, Between(1, 8)], ...] = ()

    def views(self) -> int:
        return sum(side**2 for side in self.grids) or self.crops

    def grid_sides(self) -> tuple[int, ...]:
        return self.grids

    def check(self, stage: TrainConfig, earlier: ObjectiveConfig) -> None:
        if self.shot > 1:
            raise UserError("deepemd trains at one shot. Its weights then serve for any number.")
        super().check(stage, earlier)

    def build(self, setup: Setup) -> Objective:
        return Transport(setup, self)


class Transport(Objective):
    """Trains the backbone on episodes that the learner `deepemd` scores, with each crop as one node."""

    def __init__(self, setup: Setup, config: DeepEmd):
        super().__init__(setup)
        self.config = config

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        pixels = self.views(batch, train)
        nodes = self.backbone(pixels.reshape(-1, *pixels.shape[2:]), train).reshape(*pixels.shape[:2], -1)
        return episode_classification(self.config.scores(deepemd.DeepEmdLearner(), nodes, train.next_key()))
