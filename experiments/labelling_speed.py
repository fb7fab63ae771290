"""Times the labelling page in Chromium, on a large synthetic pile.

The pile repeats the photos under DATA, whose folders name their classes. It is not embedded: each repeat gets
its photo's real features plus noise, which are put where the page keeps its features.
"""

import argparse
import dataclasses
import os
import shutil
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from experiments.common.browser import chromium, label_server
from fsljax.classifier import Classifier, queries
from fsljax.classifier.labelling import kept_features
from fsljax.core.columns import markdown_table
from fsljax.data.sources import folders

_NOISE = 0.3  # The noise's standard deviation, as a share of each component's.
# Presses a key, and returns the milliseconds until the label is saved, and until the other guesses follow it.
_TIME_A_KEY = """async (key) => {
  performance.clearResourceTimings();
  const start = performance.now();
  document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  const reply = async (action) => {
    const isReply = (entry) => entry.name.endsWith(`api/${action}`) && entry.startTime >= start;
    while (!performance.getEntriesByType("resource").some(isReply)) {
      await new Promise((resume) => setTimeout(resume, 4));
    }
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
  };
  return [await reply("label"), await reply("answers")];
}"""


def write_pile(data: str, pile: Path, size: int) -> list[str]:
    """Makes the pile and its kept features, and returns each photo's class."""
    classifier, rng = Classifier(), np.random.default_rng(0)
    real = kept_features.embed_files(classifier, data, folders.list_images(data), {})
    assert real is not None
    pile.mkdir()
    sources = rng.integers(len(real.photos), size=size)
    spread = jax.tree.map(lambda x: _NOISE * x.std(0) if x.dtype.kind == "f" else None, real.photos.rows)
    cache = kept_features.cache_of(classifier, str(pile))
    for start in range(0, size, queries.CHUNK):
        chosen = sources[start : start + queries.CHUNK]
        paths = [str(pile / f"{start + at:05}.jpg") for at in range(len(chosen))]
        for source, path in zip(chosen, paths, strict=True):
            os.symlink(os.path.abspath(real.photos.names[source]), path)
        rows = jax.tree.map(
            lambda x, std: x if std is None else x + std * rng.standard_normal(x.shape, np.float32),
            real.photos.rows[chosen],
            spread,
        )
        digests, thumbnails = rng.integers(2**63, size=len(chosen), dtype=np.uint64), real.photos.thumbnails
        photos = dataclasses.replace(
            real.photos, rows=rows, digests=digests, thumbnails=[thumbnails[i] for i in chosen]
        )
        stamps = [kept_features.stamp_of(str(pile), path) or "" for path in paths]
        kept_features.write_shard(cache, stamps, kept_features.EmbeddedFiles(photos, real.blank[chosen]))
    return [Path(real.photos.names[source]).parent.name for source in sources]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--photos", type=int, default=10_000)
    parser.add_argument(
        "--labels", type=int, nargs="+", default=[100, 400], help="the labels given beforehand"
    )
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        pile, labels = Path(folder, "pile"), Path(folder, "labels.csv")
        classes = write_pile(args.data, pile, args.photos)
        for count in args.labels:
            labels.write_text("path,label\n" + "".join(f"{i:05}.jpg,{classes[i]}\n" for i in range(count)))
            page = browser.new_page()
            with label_server(pile, "--labels", labels) as address:  # The first start may compile.
                page.goto(address)
                page.wait_for_selector("#grid .card")
            start = time.perf_counter()
            with label_server(pile, "--labels", labels) as address:
                page.goto(address)
                page.wait_for_selector("#classes li")
                opened = time.perf_counter() - start
                page.wait_for_selector("#grid .card")
                shown = time.perf_counter() - start
                times = []
                for _ in range(15):
                    # The pile is being scored again, as it is behind a user's labels.
                    page.wait_for_timeout(1000)
                    times.append(page.evaluate(_TIME_A_KEY, "Enter"))
            page.close()
            spans = [f"{np.median(each):.0f} ms (at most {each.max():.0f})" for each in np.transpose(times)]
            rows.append([str(count), f"{opened:.1f} s", f"{shown:.1f} s", *spans])
        shutil.rmtree(kept_features.cache_of(Classifier(), str(pile)))
    print(f"{args.photos:,} photos of {len(set(classes))} classes:\n")
    print(markdown_table(["labels", "page open", "photos suggested", "label saved", "guesses updated"], rows))


if __name__ == "__main__":
    main()
