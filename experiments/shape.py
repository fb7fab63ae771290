"""COSOC, Figure 11: the cosine between an image's feature and that of its silhouette, for three trainings.

Some backbones give a high cosine to any two images. So the cosine with other classes' silhouettes stands
beside it, and the share of those that the image's own silhouette beats."""

from pathlib import Path

import numpy as np

from experiments.common.figures import dots, interval, panels, table
from experiments.common.study import Argv, Study, flags, launch
from experiments.common.variants import exemplar, trained_on
from fsljax.core.errors import UserError
from fsljax.data.dataset import ImageSet
from fsljax.data.sources import scenes
from fsljax.features.extract import Extractor


def drawings(study: Study, images: ImageSet) -> dict[int, np.ndarray | bytes]:
    """Silhouettes, by the row of their image."""
    if not (folder := study.args.silhouettes):
        _, masks = scenes.draw_split(split := study.protocol.split, int(study.data.partition(":")[2] or 0))
        masks = masks.reshape(*scenes.SHAPES[split], *masks.shape[1:])[:, : study.args.images]
        return dict(enumerate(np.where(np.concatenate(masks)[..., None], 0, [255] * 3).astype(np.uint8)))
    files = {file.relative_to(folder).with_suffix(""): file for file in folder.rglob("*") if file.is_file()}
    rows = {row: files.get(Path(name).with_suffix("")) for row, name in enumerate(images.names)}
    if len({images.labels[row] for row, file in rows.items() if file}) < 2:
        raise UserError(
            f"{folder} needs silhouettes of two classes or more, at paths like {images.names[0]}."
        )
    return {row: file.read_bytes() for row, file in rows.items() if file}


def main(argv: Argv = None) -> None:
    parser = flags(__doc__, recipes="protonet cosine")
    parser.add_argument("--silhouettes", type=Path, metavar="DIR", help="drawings, at their images' paths")
    study = Study("shape", parser, argv)
    if not study.args.silhouettes and study.data.partition(":")[0] != "scenes":
        raise UserError(f"Give --silhouettes DIR, with drawings at the paths of images in {study.data}.")
    backbones = {recipe: trained_on(study, recipe, "original") for recipe in study.args.recipes}
    results = {}
    for name, backbone in (backbones | {"Exemplar": exemplar(study)}).items():
        source = study.images(backbone).source
        found = drawings(study, source.images)
        photos = source.images.take(np.array(list(found)))
        drawn = ImageSet(photos.names, photos.labels, photos.classes, list(found.values()))
        a, b = (Extractor(source.backbone, each).as_bank().vectors[:, 0] for each in (photos, drawn))
        cosines = a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        own, foreign = cosines.diagonal(), photos.labels[:, None] != photos.labels
        results[name] = np.stack(
            [own, cosines.mean(1, where=foreign), (own[:, None] > cosines).mean(1, where=foreign)]
        )

    columns = ["own silhouette", "other classes' silhouettes", "share of those beaten"]
    lines = [[name, *(interval(values, ".3f") for values in result)] for name, result in results.items()]
    for name in backbones:
        lines.append(
            [f"Exemplar vs {name}", *(interval(v, "+.3f") for v in results["Exemplar"] - results[name])]
        )
    figure, (axes,) = panels(1, size=(7, 3))
    dots(axes, {name: list(result) for name, result in results.items()}, columns[:2], "cosine")
    study.write([table(f"Cosines of {len(found)} images", ["", *columns], lines)], figure, episodes=False)


if __name__ == "__main__":
    launch(main)
