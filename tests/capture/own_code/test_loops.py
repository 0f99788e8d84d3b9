"""Loops whose length depends on the image have Python's meaning, or are refused with their line."""

from types import SimpleNamespace

import pytest
import torch
from detectron2.layers import cat
from detectron2.structures import Boxes, Instances

import d2trace
from d2trace.capture.own_code.findings import findings_now
from d2trace.capture.own_code.loops.slots import Slot
from tests.capture.own_code.following import counts_found, counts_traced, exported
from tests.capture.own_code.models import Spots, built, spots

COUNTS = (0, 1, 2, 5, 17)
GAINS, RANKS = [0.9, 0.8, 0.7], {0: 5, 1: 3, 2: 9}
slow = pytest.mark.slow


def scaled(found, factor):
    found.scores = found.scores * factor
    return found


def covered(found):
    """A mask for each box, on a grid of 8 pixels."""
    boxes, steps = found.pred_boxes.tensor[:, :, None, None], torch.arange(8) * 8
    across = (steps >= boxes[:, 0]) & (steps <= boxes[:, 2])
    return across & (steps[:, None] >= boxes[:, 1]) & (steps[:, None] <= boxes[:, 3])


class WritesEachRow(Spots):
    def finish(self, found, one):
        found.size = torch.zeros_like(found.scores)
        for n in range(len(found)):
            found.size[n] = found.pred_boxes.tensor[n].sum() * (n + 1)
        return found


class Paints(Spots):
    """With a counter, `continue`, a dict of what it has seen, and a list that it stacks."""

    def forward(self, inputs):
        found = self.detect(inputs[0])
        labels, count, of_class, areas = torch.zeros(8, 8, dtype=torch.int32), 0, {}, []
        for mask, label in zip(covered(found), found.pred_classes.tolist()):
            free = mask & (labels == 0)
            if free.sum().item() <= 0.5 * mask.sum().item():
                continue
            if label in of_class:
                labels[free] = of_class[label]
                continue
            count += 1
            if label:
                of_class[label] = count
            labels[free] = count
            areas.append(free.sum())
        total = torch.stack(areas).cumsum(0).sum() if areas else torch.tensor(0)
        return [{"instances": scaled(found, 1 / (1 + count)), "labels": labels, "total": total}]


class BestOfEachClass(Spots):
    def finish(self, found, one):
        if len(found) == 0:
            return found
        parts = []
        for label in found.pred_classes.unique():
            own = found[found.pred_classes == label]
            parts.append(own[own.scores.argsort(descending=True)[:2]])
        return Instances.cat(parts)


class Comprehensions(Spots):
    def finish(self, found, one):
        found.rank = torch.tensor([int((found.scores > score).sum()) for score in found.scores])
        kept = [n for n, label in enumerate(found.pred_classes.tolist()) if label != 1]
        return scaled(found[kept], 1 / (1 + sum(box[2] for box in found.pred_boxes) / 999))


class Breaks(Spots):
    def finish(self, found, one):
        total, last = 0, -1
        for n, score in enumerate(found.scores):
            total += score
            if total > 2.5:
                break
            last = n
        return scaled(found[: last + 2], 1 / (1 + total))


class LooksUp(Spots):
    def finish(self, found, one):
        seen = {}
        for n in range(found.scores.shape[0]):
            label = int(found.pred_classes[n])
            seen[label] = seen.get(label, 0) + 1
            found.scores[n] *= GAINS[label] ** 2 / (RANKS[label] + seen[label])
            found.pred_classes[n] = [2, 0, 1].index(label)
        found = scaled(found, {64: 0.5}.get(one["width"], 1))
        return scaled(found, 1 / (1 + len(seen) + sum(seen.values())))


class Nested(Spots):
    def finish(self, found, one):
        notes = SimpleNamespace(pairs=0)
        for first in range(len(found)):
            for second in range(first + 1, len(found), 2):
                notes.pairs += int(found.pred_classes[first] == found.pred_classes[second])
                found.scores[second] *= 0.99
        return scaled(found, 1 / (1 + notes.pairs))


class PiecesOfAnyLength(Spots):
    def pieces(self, found, into):
        for score in found.scores:
            into.append(found.scores[found.scores < score])

    def finish(self, found, one):
        pieces, length = [found.scores[:1]], 0
        self.pieces(found, pieces)
        for piece in reversed(pieces):
            length = (2 * length + piece.shape[0]) % 11
        return scaled(found, 1 / (1 + length + cat(pieces).sum() + pieces[-1].sum()))


class Shrinks(Spots):
    def finish(self, found, one):
        for label in found.pred_classes.unique():
            found = found[(found.pred_classes != label) | (found.scores >= found.scores.mean())]
        return found


class CountsInATensor(Spots):
    def finish(self, found, one):
        count = torch.tensor(0)
        for n in range(len(found)):
            found.scores[n] /= count.item() + 1
            count += 2
        return scaled(found, 1 / (1 + int(count)))


class Windows(Spots):
    def finish(self, found, one):
        total = 0.0
        for top in range(0, one["height"], 20):
            total += float(one["image"][0, top].float().mean()) + top
        return scaled(found, 1 / (1 + total / 100))


class BoxesInAList(Spots):
    def finish(self, found, one):
        boxes = []
        for n, box in enumerate(found.pred_boxes.tensor, 1):
            boxes += [Boxes(box[None] + n)]
        found.pred_boxes = Boxes.cat(boxes)
        return found


class ListsItsOwnRow(Spots):
    def finish(self, found, one):
        masks, layers = covered(found).float(), [torch.full((8, 8), 0.5)]
        for n in range(len(masks)):
            mask = masks[len(masks) - n - 1]
            mask[mask == 1] = n + 1.0
            layers.insert(0, mask)
        found.extra = masks.sum((1, 2)) + torch.stack(layers).argmax(0).sum()
        return found


class WritesThroughARow(Spots):
    def finish(self, found, one):
        for row in (found.pred_classes == 1).nonzero()[:, 0]:
            found.pred_boxes.tensor[row][2] += 3
            found.pred_boxes.tensor[-1 - row][3] = 70
        return found


class InPieces(Spots):
    def finish(self, found, one):
        found.extra = torch.cat([piece.cumsum(0) for piece in found.scores.split(4)])
        doubled = [score[None] * 2 for score in found.scores]
        if doubled != []:
            doubled = torch.cat(doubled)
        found.more = doubled
        return found


QUICK = [
    ListsItsOwnRow,
    WritesEachRow,
    BestOfEachClass,
    Comprehensions,
    Breaks,
    LooksUp,
    CountsInATensor,
]
OTHERS = [Paints, Nested, PiecesOfAnyLength, Shrinks, Windows, BoxesInAList]
OTHERS += [WritesThroughARow, InPieces]


@pytest.mark.parametrize("cls", [*QUICK, *(pytest.param(one, marks=slow) for one in OTHERS)])
def test_the_graph_does_what_the_loop_does(cls):
    found = counts_traced(built(cls), COUNTS, sizes=((48, 64), (64, 40)))
    assert found[0] == 0 and found[-1] > 1


@pytest.mark.parametrize(
    ("cls", "format"),
    [
        (Paints, "onnx"),
        *(
            pytest.param(cls, format, marks=slow)
            for format in ("graphmodule", "onnx", "torchscript", "openvino")
            for cls in (*QUICK, *OTHERS)
            # OpenVINO cannot read the second, and the export says so.
            if (cls, format) not in ((Paints, "onnx"), (BestOfEachClass, "openvino"))
        ),
    ],
)
def test_the_file_holds_the_loop(cls, format, tmp_path):
    model, manifest = exported(cls, tmp_path, format, samples=(9,))
    assert "loop" in {branch["handling"] for branch in manifest.branches}
    assert counts_found(model, tmp_path, COUNTS)[-1] > 1


@slow
def test_a_saved_loop_converts_to_another_format(tmp_path):
    model, _ = exported(Paints, tmp_path / "saved", samples=(9,))
    d2trace.convert(tmp_path / "saved", tmp_path / "onnx", format="onnx", sample_images=[spots(9)])
    assert counts_found(model, tmp_path / "onnx", COUNTS) == [*COUNTS]


class RarelyTwice(Spots):
    def finish(self, found, one):
        factor = 1.0
        for score in found.scores[found.scores == found.scores.sort()[0][-1:].sum()]:
            factor *= float(score)
        return scaled(found, factor)


def test_a_second_round_that_no_image_gives_is_forced(tmp_path, monkeypatch):
    _, manifest = exported(RarelyTwice, tmp_path / "right")
    assert any("with several rounds" in line for line in manifest.verification["forced"])
    put = Slot.value  # a fault that only a second round shows

    def forgetful(slot, tensors):
        value = put(slot, tensors)
        return slot.first if findings_now().loops else value

    monkeypatch.setattr(Slot, "value", forgetful)
    with pytest.raises(d2trace.VerificationError, match="several rounds"):
        exported(RarelyTwice, tmp_path / "wrong")


class NeverEmpty(ListsItsOwnRow):
    def detect(self, one):
        return super().detect({**one, "image": one["image"].clamp(min=200)})


@slow
@pytest.mark.parametrize("format", ["graphmodule", "onnx"])
def test_a_loop_that_always_has_a_round_is_compared_with_none_too(tmp_path, format):
    _, manifest = exported(NeverEmpty, tmp_path, format)
    assert any("no round: its test overridden" in line for line in manifest.verification["forced"])


class SeenBefore(Spots):
    """No image has two such detections, and to override the test would look up a missing key."""

    def finish(self, found, one):
        first, total = {}, torch.zeros(())
        for score, label in zip(found.scores, found.pred_classes):
            if score == found.scores.amax():
                if int(label) in first:
                    total = total + first[int(label)]
                first[int(label)] = score
        return scaled(found, 1 / (1 + total))


@slow
def test_a_side_that_needs_an_earlier_round_is_reached_by_repeating_the_loop(tmp_path):
    _, manifest = exported(SeenBefore, tmp_path)
    assert any(
        "in first:` at" in line and "true" in line for line in manifest.verification["forced"]
    )


class NoneAtFirst(Spots):
    def finish(self, found, one):
        best = None
        for score in found.scores:  # here
            best = score if best is None else best + score
        return found if best is None else scaled(found, 1 / best)


class FromAnEarlierRound(Spots):
    def finish(self, found, one):
        for n, score in enumerate(found.scores):  # here
            if n % 2 == 0:
                even = score * 1
            found.scores[n] *= even
        return found


class Returns(Spots):
    def finish(self, found, one):
        for n, score in enumerate(found.scores):  # here
            if score > 0.95:
                return found[:n]
        return found


class ListsOneTensor(Spots):
    def finish(self, found, one):
        total, totals = torch.zeros(()), []
        for score in found.scores:  # here
            total += score
            totals.append(total)  # here
        found.total = torch.tensor(totals)
        return found


class ChangesAListedRow(Spots):
    def finish(self, found, one):
        scores, listed = found.scores.clone(), []
        for n in range(len(scores)):  # here
            listed.append(scores[n])  # here
            scores[0] += 1
        found.extra = torch.tensor(listed)
        return found


class ListsItsRowsTwice(Spots):
    def finish(self, found, one):
        boxes, listed = found.pred_boxes.tensor.clone(), []
        for _ in range(2):
            for box in boxes:  # here
                box += 1
                listed.append(box)  # here
        found.extra = boxes + torch.stack(listed).sum(0)
        return found


class ListsARowOfARepeat(Spots):
    def finish(self, found, one):
        rows, listed = torch.zeros(1, 2).expand(len(found), 2), []
        for n in range(len(found)):  # here
            row = rows[n]
            row += 1
            listed.append(row)  # here
        found.extra = torch.stack(listed)
        return found


class ChangesAnItem(Spots):
    def finish(self, found, one):
        notes = [{"score": score} for score in found.scores]  # here
        for note in notes:  # here
            note["score"] = note["score"] / 2
        found.scores = torch.tensor([note["score"] for note in notes])
        return found


class Sorts(Spots):
    def finish(self, found, one):
        scores = found.scores.tolist()
        scores.sort()  # here
        found.scores = torch.tensor(scores)
        return found


class SharesItsStart(Spots):
    def finish(self, found, one):
        scores = found.scores
        for label in found.pred_classes:  # here
            scores *= 0.9
            scores = scores + label
        found.other = scores
        return found


class CatchesInTheLoop(Spots):
    def finish(self, found, one):
        try:
            for score in found.scores:
                if score > 0.95:  # here
                    raise ValueError
        except ValueError:
            return found[:1]
        return found


class Remembers(Spots):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def finish(self, found, one):
        for score in found.scores:
            self.seen += bool(score > 2)  # here
        return scaled(found, 1 / (1 + self.seen))  # here


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (NoneAtFirst, "`best` is None before it, and a 0-D float32 tensor after a round"),
        (FromAnEarlierRound, "`even` is set in one round, and read in another"),
        (Returns, "it has a `return`"),
        (ListsOneTensor, "two names may share a tensor"),
        (ChangesAListedRow, "two names may share a tensor"),
        (ListsItsRowsTwice, "two names may share a tensor"),
        (ListsARowOfARepeat, "two names may share a tensor"),
        (ChangesAnItem, "a later change to an item"),
        (Sorts, "no graph has `sort`"),
        (SharesItsStart, "two names may share a tensor"),
        (CatchesInTheLoop, "the model catches that"),
        (Remembers, "changes `seen` and later reads it"),
    ],
)
def test_what_a_graph_cannot_do_is_refused_with_its_line(cls, reason):
    with pytest.raises(d2trace.TraceError) as raised:
        d2trace.trace(built(cls))
    assert reason in str(raised.value) and "# here" in str(raised.value)
