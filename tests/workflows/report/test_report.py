import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import d2trace
from d2trace.cli.main import main
from d2trace.manifest import Labels, Manifest
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from d2trace.verify.report import describe
from d2trace.workflows.report.content import Report
from d2trace.workflows.report.differences import EXACT, VISIBLE, difference
from d2trace.workflows.report.file import render
from d2trace.workflows.report.pictures import Gallery, pair_of
from tests.paths import DATA, ROOT
from tests.toy import Toy, toy

ARTIFACT = DATA / "53c73ee/graphmodule"
HOSTILE = "<script>alert(1)</script>\"'&amp;{{7*7}}"
HOSTILE_FILE = "<script>alert(2)<img src=x onerror=alert(3)>.png"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text("utf-8").partition("</style>")[2])
        self.text = " ".join(" ".join(self.texts).split())
        self.verdict = self.texts[1]

    def handle_starttag(self, tag, _attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())


class Counting(Toy):
    def finish(self, found):
        if (found.scores > 2).any():  # which no image reaches
            found.scores = found.scores * 0.9
        return found


def hostile_export(folder, model, **options):
    model.d2trace_info = replace(model.d2trace_info, labels=Labels([HOSTILE + n for n in "abc"]))
    shutil.copy(DEMO_IMAGE, sample := folder / HOSTILE_FILE)
    options |= {"sample_images": [sample], "report": folder / "report.html"}
    return d2trace.export(model, folder / "out", **options)


def move_the_best_box(monkeypatch):
    unpad = Predictor._unpad

    def faulty(predictor, pixels, outputs):
        outputs["boxes"][:1] += 3
        return unpad(predictor, pixels, outputs)

    monkeypatch.setattr(Predictor, "_unpad", faulty)


def test_a_pass_has_its_verdict_pictures_cases_branches_and_speed(tmp_path):
    manifest = hostile_export(tmp_path, toy(Counting))
    page = Page(tmp_path / "report.html")
    assert page.verdict == "The export “out” finds what the original model finds."
    assert "script" not in page.tags and page.tags.count("img") == 4
    assert HOSTILE + "a" in page.text and f"differ most {HOSTILE_FILE} (" in page.text
    assert all(case["name"] in page.text for case in manifest.verification["images"])
    assert "where it is true no image got there" in page.text
    assert "where it is false compared on a case" in page.text
    assert "images a second" in page.text and str(tmp_path) not in page.text
    assert not list((tmp_path / "out").glob("*.html"))


def test_a_failure_is_reported_with_the_difference_marked(tmp_path, monkeypatch, capsys):
    move_the_best_box(monkeypatch)
    assert main(["verify", str(ARTIFACT), "--recorded", "--report", str(tmp_path / "r.html")]) == 1
    assert "the report shows what went wrong" in capsys.readouterr().err
    page = Page(tmp_path / "r.html")
    assert page.verdict.startswith("Do not ship it: the export does not find")
    for words in ("boxes: off by", "Failed on", "1 difference", "has moved by 3 px", "FAILED"):
        assert words in page.text
    assert "passed" not in page.text


def test_a_model_that_cannot_be_traced_and_an_unchecked_file_say_so(tmp_path):
    class Listing(Toy):
        def describe(self, found, one):
            return [found]

    (file := tmp_path / "r.html").touch()  # as mktemp leaves it
    with pytest.raises(d2trace.TraceError):
        d2trace.export(toy(Listing), tmp_path / "out", report=file, verify=False)
    assert Page(file).verdict.startswith("Nothing was exported: the model returns a list")
    d2trace.export(toy(), tmp_path / "out", report=file, verify=False)
    assert "has not been compared with the original" in Page(file).verdict


def test_eval_shows_each_class_and_the_images_with_most_errors(tmp_path):
    command = [sys.executable, ROOT / "datasets/shapes.py", tmp_path, "--count", "8"]
    subprocess.run(command, check=True)
    data = json.loads((labels := tmp_path / "annotations.json").read_text())
    data["annotations"].append({"image_id": 5, "category_id": 3, "bbox": [0, 0, 9, 9]})
    labels.write_text(json.dumps(data))
    arguments, file = (DATA / "v1/onnx", labels, tmp_path / "images"), tmp_path / "r.html"
    boxes = d2trace.evaluate(*arguments, report=file)["artifact"]["bbox"]
    page = Page(file)
    assert page.verdict.startswith(f"On 8 labelled images, the export has {boxes['AP']:.1f} box AP")
    squares = sum(one["category_id"] == 3 for one in data["annotations"])
    assert f"square {boxes['AP-square']:.1f} 100% {1 - 1 / squares:.0%}" in page.text
    assert "00004.png 1 difference" in page.text and "square is missing" in page.text

    d2trace.evaluate(*arguments, report=file, config="demo")  # which replaces its own
    assert "the original has" in Page(file).verdict and "No difference to see" in Page(file).text


def test_eval_writes_one_without_torch_or_detectron2(tmp_path):
    labels = {"images": [{"id": 1, "file_name": DEMO_IMAGE.name}], "annotations": []}
    labels["annotations"].append({"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]})
    labels["categories"] = [{"id": 1, "name": "circle"}]
    (tmp_path / "a.json").write_text(json.dumps(labels))
    program = "import sys; sys.modules.update(torch=None, detectron2=None)\n"
    program += "from d2trace.cli.main import main; sys.exit(main())"
    words = ["eval", DATA / "v1/onnx", DATA / "v1/openvino", "--images", DEMO_IMAGE.parent]
    words += ["--annotations", tmp_path / "a.json", "--report", tmp_path / "r.html"]
    subprocess.run([sys.executable, "-c", program, *words], cwd=ROOT, check=True)
    assert "“onnx” has 0.0 box AP; “openvino” has 0.0" in Page(tmp_path / "r.html").verdict


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.html", "did not write it"),
        ("report.md", "FILE.html"),
        ("out/inner/report.html", "holds your pictures"),
        ("mine.html/report.html", "cannot write the report"),
    ],
)
def test_a_bad_place_is_refused_before_the_work(name, message, tmp_path):
    (tmp_path / "mine.html").write_text("my page")
    with pytest.raises(d2trace.InputError, match=message):
        d2trace.export("no such config", tmp_path / "out", report=tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["my page"]


def detections(*rows, size=(100, 200), **more):
    table = np.array(rows, np.float32).reshape(-1, 6)
    outputs = {"boxes": table[:, :4], "scores": table[:, 4], "classes": table[:, 5].astype(int)}
    return Detections(size, outputs | more, Labels(["cat", "dog"]))


def test_each_kind_of_difference_is_named_and_painted():
    boxes = [[30 * n, 10, 30 * n + 20, 30] for n in range(6)]
    labels = np.zeros((100, 200), np.int32)
    wanted = detections(*([*box, 0.9, 0] for box in boxes[:5]), semantic=labels.copy())
    labels[80:, 150:] = 1
    changed = [[*boxes[0], 0.9, 0], [*boxes[1], 0.9, 1], [*boxes[2], 0.85, 0], [*boxes[5], 0.7, 1]]
    got = detections(*changed, [94, 10, 114, 30, 0.9, 0], semantic=labels)
    visible = {
        f"cat (0.90) {one}" for one in ("is taken for dog", "has moved by 4 px", "is missing")
    }
    visible.add("dog (0.70) is new")
    assert {mark.text for mark in difference(wanted, got, VISIBLE).marks} == visible
    exact = difference(wanted, got, EXACT)
    assert {mark.text for mark in exact.marks} == {*visible, "cat (0.90) scores 0.850"}

    pair = pair_of("x", np.zeros((100, 200, 3), np.uint8), {"a": wanted, "b": got}, exact)
    assert "1,000 pixels (5.0%)" in pair.summary
    corners = [np.array(Image.open(io.BytesIO(one.content)))[-9, -9] for one in pair.pictures]
    assert [red > 240 and green < 20 for red, green, _ in corners] == [False, True]


def test_a_report_stays_under_10_mb_for_any_number_of_images():
    noise = np.random.default_rng(0).integers(0, 2, (900, 900, 3), np.uint8) * 255
    nothing, gallery = detections(size=(900, 900)), Gallery()
    pair = pair_of("", noise, {"a": nothing, "b": nothing}, difference(nothing, nothing, EXACT))
    for number in np.random.default_rng(0).permutation(100_000).tolist():
        gallery.offer(
            number // 2,
            number,
            lambda number=number: replace(pair, title=str(number), differs=True),
        )
    assert [one.title for one in gallery.pairs] == [str(99_999 - 2 * n) for n in range(6)]
    manifest = Manifest.read(ARTIFACT)
    manifest.verification["images"] *= 50_000
    assert 3e6 < len(render(Report("x", {"x": manifest}, pictures=gallery.pairs))) < 10e6


def test_a_loss_is_put_in_words():
    report = {"reference": "eager", "images": [], "notes": [], "max_loss": 0.15}
    report |= {"loss": {"boxes": 0.07, "semantic": 0.02}, "class_loss": {"cat": 0.1, "dog": 0.0}}
    words = describe(report | {"changes": {"confident": 40, "missed": 3, "added": 1}})
    for part in ("misses 3 of the model's 40", "by 93.0%", "2.0% of the pixels", "cat", "eval"):
        assert part in words


@pytest.mark.slow
def test_an_int8_file_and_a_part_are_reported(tmp_path):
    command = [sys.executable, ROOT / "datasets/shapes.py", tmp_path, "--count", "12"]
    subprocess.run(command, check=True)
    file, options = tmp_path / "r.html", {"precision": "int8", "calibrate": tmp_path / "images"}
    manifest = d2trace.export("demo", tmp_path / "out", format="onnx", report=file, **options)
    changes = manifest.verification["changes"]
    assert changes["confident"] > 10 > changes["missed"]
    assert f"in int8: it misses {changes['missed']} of the model's" in Page(file).verdict
    d2trace.export("demo", tmp_path / "part", part="roi_heads.box_head", report=file)
    assert "values agree" in Page(file).text and "img" not in Page(file).tags


@pytest.mark.slow
@pytest.mark.parametrize("width", [1366, 375])
def test_a_browser_shows_it_offline_and_runs_nothing(width, tmp_path, monkeypatch):
    api = pytest.importorskip("playwright.sync_api", reason="needs the extra test-all")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on PATH, such as Debian's package chromium")
    move_the_best_box(monkeypatch)
    with pytest.raises(d2trace.VerificationError):
        hostile_export(tmp_path, toy())
    assert not (tmp_path / "out").exists()

    requests, dialogs = [], []
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        # Without the page's own policy, which would hide a slip in its escaping.
        page = browser.new_page(
            offline=True, bypass_csp=True, viewport={"width": width, "height": 800}
        )
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        page.goto(address := (tmp_path / "report.html").as_uri())
        assert page.inner_text("h1").startswith("Do not ship")
        assert HOSTILE in page.inner_text("article ol") and HOSTILE_FILE in page.inner_text("h3")
        assert page.evaluate("[...document.images].map(one => one.naturalWidth)") == [900, 900]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("script").count() == 0
    assert not dialogs and [url for url in requests if not url.startswith("data:")] == [address]
