from fsljax.config import EvalConfig, ValidationConfig
from fsljax.config_files import load_config


def get_config(preset="tiny"):
    config = load_config("cosoc:demo")
    config.preset, config.precision = preset, "float32"
    config.backbone.widths, config.backbone.image_size = (8, 16), 8
    config.pretrain.objective.queue, config.pretrain.objective.dim = 24, 8
    config.cos.crops, config.cos.clusters = 4, 2
    for stage in config.pretrain, config.train:
        stage.steps, stage.batch_size, stage.optimizer.learning_rate = 10, 8, 0.01
        stage.validation = ValidationConfig(every=5, shot=2, episodes=20)
    config.eval = EvalConfig(("proto", "soc"), way=3, shots=(2,), queries=3, episodes=20)
    config.runtime.log_every, config.runtime.checkpoint_every = 1, 3
    return config
