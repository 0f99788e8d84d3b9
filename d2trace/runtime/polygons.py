"""A mask as polygons, in COCO's coordinates: the centre of the first pixel is at 0.5, 0.5."""

import numpy as np

# Through the centres of the outermost pixels, and a hair outside them at the left and the top.
# Readers that test each pixel's centre get the mask back, and those that round add little.
_LEVEL = 0.99


def polygons_of(top: int, left: int, patch: np.ndarray) -> list[np.ndarray]:
    """Kx2 x and y for each piece. COCO has no holes, so a cut joins each to its outline."""
    from contourpy import contour_generator

    if not patch.any():
        return []
    tracer = contour_generator(z=np.pad(patch, 1).astype(float), fill_type="OuterOffset")
    polygons = []
    for points, starts in zip(*tracer.filled(_LEVEL, 2)):
        outline, *holes = (_corners(ring[:-1]) for ring in np.split(points, starts[1:-1]))
        for hole in holes:
            nearest = int(np.abs(outline - hole[0]).sum(1).argmin())
            outline = np.concatenate([outline[: nearest + 1], hole, hole[:1], outline[nearest:]])
        outline = np.minimum(outline, outline.round())
        polygons.append((outline + (left - 0.5, top - 0.5)).round(2))
    return polygons


def _corners(ring: np.ndarray) -> np.ndarray:
    """Without the points that lie on a straight line between their neighbours."""
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    return ring[np.abs(before[:, 0] * after[:, 1] - before[:, 1] * after[:, 0]) > 1e-9]
