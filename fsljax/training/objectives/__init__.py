"""Importing an objective's file registers its name, as in `--config.train.objective=protonet`."""

from fsljax.training.objectives.baseline_pp import BaselinePlusPlus
from fsljax.training.objectives.cosine import Cosine
from fsljax.training.objectives.exemplar import Exemplar
from fsljax.training.objectives.inv_equ import InvEqu
from fsljax.training.objectives.protonet import ProtoNet
from fsljax.training.objectives.s2m2 import S2M2

__all__ = ["S2M2", "BaselinePlusPlus", "Cosine", "Exemplar", "InvEqu", "ProtoNet"]
