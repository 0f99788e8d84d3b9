"""The IoU of upright and rotated boxes, in NumPy alone."""

import numpy as np

from d2trace.runtime.draw import corners_of


def box_iou(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Of every pair."""
    these, those = these.astype(float), those.astype(float)
    if these.shape[1] == 4:
        sides = np.minimum(these[:, None, 2:], those[:, 2:]) - np.maximum(
            these[:, None, :2], those[:, :2]
        )
        shared = sides.clip(0).prod(2)
        areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (these, those)]
    else:
        shared = np.array([[_shared_area(one, other) for other in those] for one in these])
        shared = shared.reshape(len(these), len(those))
        areas = [boxes[:, 2] * boxes[:, 3] for boxes in (these, those)]
    return np.divide(
        shared, areas[0][:, None] + areas[1] - shared, np.zeros_like(shared), where=shared > 0
    )


def _shared_area(one: np.ndarray, other: np.ndarray) -> float:
    """Cuts one rectangle with each edge of the other. Points are complex numbers."""
    shape, cutter = ([complex(*corner) for corner in corners_of(box)] for box in (one, other))
    for start, end in zip(cutter, [*cutter[1:], cutter[0]]):
        inside = [((end - start).conjugate() * (point - start)).imag for point in shape]
        cut = []
        for n, point in enumerate(shape):
            if inside[n - 1] * inside[n] < 0:
                cut.append(point + (shape[n - 1] - point) * inside[n] / (inside[n] - inside[n - 1]))
            cut += [point] * (inside[n] >= 0)
        shape = cut
    area = abs(sum((shape[n - 1].conjugate() * point).imag for n, point in enumerate(shape))) / 2
    return min(area, one[2] * one[3], other[2] * other[3])
