"""Saliency from robust background detection (Zhu et al. 2014)."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from fsljax.features.saliency.maps import Lab, Rgb, SaliencyMap, rescale, to_lab

PerRegion = Float[np.ndarray, " region"]
Distances = Float[np.ndarray, "region region"]
Links = Bool[np.ndarray, "region region"]
Regions = Int[np.ndarray, "height width"]

_REGIONS = 200  # The authors' superpixels have 600 pixels each, on images of 400 × 300.
_LEAST_PIXELS = 16
_SIGMA_GEODESIC, _SIGMA_NEIGHBOUR, _SIGMA_SPACE = 7, 10, 0.4
_BACKGROUND_WEIGHT = 5
_SURELY_CONNECTED, _SURE_WEIGHT = 3, 1000


def robust_background(rgb: Rgb) -> SaliencyMap:
    """Scores each superpixel by its contrast with the background.

    The background is whatever is well connected to the image's border. The authors' code adapts the colour
    scales to each image. Here they are fixed at the values that their code suggests.
    """
    from skimage.filters import threshold_otsu

    lab = to_lab(rgb)
    regions = _superpixels(lab)
    colours = _means(lab, regions)
    places = _means((np.indices(regions.shape).transpose(1, 2, 0) + 0.5) / regions.shape, regions)
    distances = scipy.spatial.distance.cdist(colours, colours)
    touching, on_border = region_graph(regions)
    around = np.outer(on_border, on_border)

    connectivity = boundary_connectivity(distances, touching | around, on_border)
    background = 1 - _gaussian(connectivity, 1)
    nearness = _gaussian(scipy.spatial.distance.cdist(places, places), _SIGMA_SPACE)
    foreground = rescale((distances * nearness) @ background)
    if not foreground.any():
        return np.zeros(regions.shape)
    foreground[foreground < threshold_otsu(foreground)] = 0
    background[connectivity > _SURELY_CONNECTED] = _SURE_WEIGHT
    within_two = touching.astype(np.float32) @ touching > 0
    smoothness = (within_two | around) * (_gaussian(distances, _SIGMA_NEIGHBOUR) + 0.1)
    return rescale(least_squares_saliency(_BACKGROUND_WEIGHT * background, foreground, smoothness))[regions]


def region_graph(regions: Regions) -> tuple[Links, Bool[np.ndarray, " region"]]:
    """Returns which pairs of regions touch (each touches itself), and which regions lie on the border."""
    touching = np.eye(regions.max() + 1, dtype=bool)
    touching[regions[1:], regions[:-1]] = touching[regions[:, 1:], regions[:, :-1]] = True
    on_border = np.zeros(len(touching), bool)
    on_border[regions[[0, -1]]] = on_border[regions[:, [0, -1]]] = True
    return touching | touching.T, on_border


def boundary_connectivity(
    distances: Distances, links: Links, on_border: Bool[np.ndarray, " region"]
) -> PerRegion:
    """Returns the border length of the area that each region blends into, over that area's square root."""
    # Two regions of one colour are joined by an edge of length zero, so zero cannot stand for no edge.
    graph = scipy.sparse.csgraph.csgraph_from_dense(np.where(links, distances, np.inf), null_value=np.inf)
    blends = _gaussian(scipy.sparse.csgraph.shortest_path(graph), _SIGMA_GEODESIC)
    return blends[:, on_border].sum(1) / np.sqrt(blends.sum(1))


def least_squares_saliency(background: PerRegion, foreground: PerRegion, smoothness: Distances) -> PerRegion:
    """Minimises Σ background·s² + Σ foreground·(s - 1)² + Σ over pairs of smoothness·(s_p - s_q)²."""
    laplacian = np.diag(smoothness.sum(1)) - smoothness
    return np.linalg.solve(laplacian + np.diag(background + foreground), foreground)


def _superpixels(lab: Lab) -> Regions:
    from skimage.segmentation import slic

    count = np.clip(lab[..., 0].size // _LEAST_PIXELS, 1, _REGIONS)
    # slic rescales its input to [0, 1], and the compactness of 20 is meant in Lab units.
    regions = slic(lab, count, compactness=20 / max(np.ptp(lab), 1), convert2lab=False)
    return np.unique(regions, return_inverse=True)[1].reshape(regions.shape)


def _means(values: Float[np.ndarray, "height width n"], regions: Regions) -> Float[np.ndarray, "region n"]:
    sums = [np.bincount(regions.ravel(), plane.ravel()) for plane in values.transpose(2, 0, 1)]
    return np.stack(sums, 1) / np.bincount(regions.ravel())[:, None]


def _gaussian(x: Float[np.ndarray, "*shape"], sigma: float) -> Float[np.ndarray, "*shape"]:
    return np.exp(-0.5 * (x / sigma) ** 2)
