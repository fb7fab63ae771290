"""A folder for each class, with or without `train/val/test` above."""

from etils import epath

from fsljax.data.dataset import SPLITS, WHOLE, Dataset, ImageSet


def read(root: epath.Path) -> Dataset | None:
    def images(folder: epath.Path) -> ImageSet:
        files = sorted(str(f) for d in folder.iterdir() if d.is_dir() for f in d.iterdir())
        names = [f[len(str(root)) + 1 :] for f in files]
        return ImageSet.build(names, [name.split("/")[-2] for name in names], files)

    splits = {name: images(root / name) for name in SPLITS if (root / name).is_dir()}
    return Dataset(str(root), "class folders", splits or {WHOLE: images(root)})
