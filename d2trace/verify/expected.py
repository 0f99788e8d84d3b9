"""The eager model's result, as what an export is compared with. Imports no framework."""

import numpy as np

from d2trace.runtime.detections import Detections

BOX_LIMIT = 0.1  # pixels at the network's resolution
SCORE_LIMIT = 1e-3


class Expected(Detections):
    """Detections that know where another best pixel or label would have been as good."""

    scale = 1.0  # network pixels for each pixel of the image
    network_pixels = 0
    outlined = False  # whether the model gave no boxes, so that they outline its masks
    sides: frozenset[tuple[int, bool]] = frozenset()  # of the branches on data, those it took
    label_count = 0  # of the semantic map

    @property
    def is_large(self) -> bool:
        return self.network_pixels > 500_000

    def peak(self, name: str) -> float:
        """The largest magnitude in an output."""
        peaks = vars(self).setdefault("_peaks", {})
        if name not in peaks:
            peaks[name] = float(np.abs(self.outputs[name].astype(np.float32)).max(initial=0))
        return peaks[name]

    def keypoints_tie(self, row: int, points: np.ndarray) -> np.ndarray:
        """Whether each x, y is another pixel, at which the heat map ties with its best."""
        return np.zeros(len(points), bool)

    def labels_tie(self, where: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Whether, at the pixels `where`, each of `labels` ties with the best one."""
        return np.zeros(len(labels), bool)

    def runner_up(self) -> np.ndarray:
        """The semantic map, with the second best label wherever that ties with the best."""
        return self.outputs["semantic"]


def whole_mask(found: Detections, index: int, shift: float = 0.0) -> np.ndarray:
    """One mask at a time, so that a large image with many masks is never in memory twice."""
    if "masks" in found.outputs:
        return found.outputs["masks"][index]
    top, left, patch = found.mask_patch(index, shift)
    mask = np.zeros(found.image_size, bool)
    mask[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return mask


def outline(mask: np.ndarray) -> list[int]:
    columns, rows = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
    return [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else [0, 0, 0, 0]
