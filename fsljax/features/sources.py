"""Opens a feature file or a data set as a source of features."""

from fsljax.config import DataConfig
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import WHOLE
from fsljax.features.extract import Extractor, Source
from fsljax.features.files import is_feature_file, load_features
from fsljax.models import Backbone


def open_source(path: str, backbone: Backbone, split: str) -> Source:
    """Returns a feature file's features, or else one split of a data set. An unsplit set is taken whole."""
    if is_feature_file(path):
        return load_features(path)
    data = Benchmark(DataConfig(path))
    split = WHOLE if data.unsplit else split
    return Extractor(backbone, data[split], data.name_of(split))
