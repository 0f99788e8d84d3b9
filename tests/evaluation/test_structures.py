import copy
import pickle

import numpy as np
from detectron2.structures import Instances

from d2trace.evaluation.instances import to_outputs
from d2trace.runtime.detections import Detections

ROWS = np.arange(3.0)
OWN = {"pose.u": ROWS, "pose.pair.0": ROWS + 10, "pose.pair.1": ROWS + 20, "depth": -ROWS}
WHOLE = {"light": np.array(0.5), "scene.colour": ROWS, "levels.0": ROWS[:2], "levels.1": ROWS[:1]}


def outputs():
    boxes = {"boxes": np.ones((3, 4), np.float32)}
    return to_outputs(Detections((4, 4), {**boxes, **OWN, **WHOLE}, per_image=WHOLE))


def test_a_field_of_several_tensors_follows_its_detections():
    found = pickle.loads(pickle.dumps(outputs()["instances"]))
    assert set(found.get_fields()) == {"pred_boxes", "scores", "pred_classes", "pose", "depth"}
    chosen = Instances.cat([found[found.depth < 0], found[0]]).to("cpu")
    assert len(chosen.pose) == 3 and chosen.pose.u.tolist() == [1, 2, 0]
    assert [member.tolist() for member in chosen.pose["pair"]] == [[11, 12, 10], [21, 22, 20]]
    assert found.pose[-1].u.tolist() == [2]


def test_whole_image_outputs_are_beside_the_instances():
    result = copy.deepcopy(outputs())
    assert result["light"].shape == () and result["light"] == 0.5
    assert result["scene"].colour.tolist() == result["scene"]["colour"].tolist() == [0, 1, 2]
    assert [len(level) for level in result["levels"]] == [2, 1]
