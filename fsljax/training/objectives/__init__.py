"""The built-in training objectives.

Importing an objective's module registers its name, as used in `--config.train.objective=protonet`.
"""

from fsljax.training.objectives.baseline_pp import BaselinePlusPlus
from fsljax.training.objectives.cosine import Cosine
from fsljax.training.objectives.deepemd import DeepEmd
from fsljax.training.objectives.exemplar import Exemplar
from fsljax.training.objectives.feat import Feat
from fsljax.training.objectives.inv_equ import InvEqu
from fsljax.training.objectives.linear import LinearBaseline
from fsljax.training.objectives.meta_baseline import MetaBaseline
from fsljax.training.objectives.protonet import ProtoNet
from fsljax.training.objectives.rfs import Rfs
from fsljax.training.objectives.s2m2 import S2M2

__all__ = [
    "S2M2",
    "BaselinePlusPlus",
    "Cosine",
    "DeepEmd",
    "Exemplar",
    "Feat",
    "InvEqu",
    "LinearBaseline",
    "MetaBaseline",
    "ProtoNet",
    "Rfs",
]
