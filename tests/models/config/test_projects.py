"""Loading a project as it loads itself."""

import subprocess
import sys
import textwrap
from pathlib import Path

import detectron2
import pytest
from detectron2.structures import Boxes
from omegaconf import OmegaConf

from d2trace.capture.rewrites.registry import rewrites_applied
from d2trace.errors import InputError
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.config import placeholders
from d2trace.models.config.lazy_config import PythonConfig
from tests.configs import describe

DEMO = zoo.PRESETS / "demo.yaml"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(placeholders._finder, "names", set())

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


OWN_CONFIG = """
    from detectron2 import config

    def get_cfg():
        cfg = config.get_cfg()
        cfg.MODEL.LEVEL = 1
        return cfg
"""
OWN_REGISTRY = """
    from detectron2 import modeling
    from fvcore.common.registry import Registry

    META_ARCH_REGISTRY = Registry("OWN")

    @META_ARCH_REGISTRY.register()
    class GeneralizedRCNN(modeling.GeneralizedRCNN):
        def __init__(self, cfg):
            super().__init__(cfg)
            self.level = cfg.MODEL.LEVEL
"""
OWN_BUILDER = """
    from detectron2 import modeling

    def build_model(cfg):
        model = modeling.build_model(cfg)
        model.level = cfg.MODEL.LEVEL
        return model
"""


@pytest.mark.parametrize("name, code", [("own_registry", OWN_REGISTRY), ("own_build", OWN_BUILDER)])
def test_a_package_that_mirrors_detectron2(write, name, code):
    package = write(f"{name}/__init__.py").parent
    write(f"{name}/config.py", OWN_CONFIG)
    write(f"{name}/modeling.py", code)
    assert build_model("demo", overrides=["MODEL.LEVEL", 4], imports=[package]).level == 4


def test_code_imports_from_the_top_of_its_project(write):
    write("requirements.txt")
    write("top_level_helpers.py", "LEVEL = 7")
    code = "from top_level_helpers import LEVEL\ndef add_config(cfg): cfg.LEVEL = LEVEL"
    describe("demo", ["LEVEL", 2], [write("wrappers/inner_wrapper.py", code)])


def test_a_python_config_is_built_on_the_cpu_whatever_device_it_names():
    cfg = OmegaConf.create({"model": {"_target_": "torch.nn.LayerNorm", "device": "cuda:7"}})
    cfg.model.normalized_shape = 2
    assert PythonConfig(cfg).instantiate().weight.is_cpu


def test_a_missing_extension_names_the_option_that_goes_on(write):
    code = """
        try:
            from fast_kernels.attention import forward
        except ModuleNotFoundError:
            raise ModuleNotFoundError("Please run make.sh")
    """
    project = write("needs_kernels.py", code)
    with pytest.raises(InputError, match="(?s)make.sh.*--without fast_kernels"):
        build_model("demo", imports=[project])
    info = build_model("demo", imports=[project], without=["fast_kernels"]).d2trace_info
    assert info.source["without"] == ["fast_kernels"] and "fast_kernels" in info.reference_notes[0]
    with pytest.raises(RuntimeError, match="fast_kernels.attention.forward is needed after all"):
        sys.modules["needs_kernels"].forward()


@pytest.mark.parametrize("name, message", [("torch", "already imported"), ("a/b", "not a module")])
def test_what_cannot_be_left_out(write, name, message):
    with pytest.raises(InputError, match=message):
        describe("demo", without=[name])


def test_a_file_that_builds_a_yacs_config(write):
    script = f"""
        from detectron2.config import get_cfg
        from detectron2.data import DatasetCatalog, MetadataCatalog

        DatasetCatalog.register("from_script", list)  # fails if it runs twice
        MetadataCatalog.get("from_script").thing_classes = ["a", "b", "c"]
        cfg = get_cfg()
        cfg.merge_from_file({str(DEMO)!r})
        cfg.DATASETS.TEST = ("from_script",)
        cfg.MODEL.WEIGHTS = {str(zoo.DEMO_WEIGHTS)!r}
        cfg.freeze()
    """
    file = write("notebook.py", script)
    model = build_model(file, overrides=["TEST.DETECTIONS_PER_IMAGE", 5])
    assert model.roi_heads.box_predictor.test_topk_per_image == 5
    assert model.d2trace_info.labels.class_names == ["a", "b", "c"]
    assert build_model(file).roi_heads.box_predictor.test_topk_per_image == 100


@pytest.mark.parametrize(
    "code, message",
    [
        ("def main(): cfg = get_cfg()", "leaves no CfgNode"),
        ("\ncfg = 1 / 0", r"ZeroDivisionError.*script.py:2"),
        ("cfg = None\nraise SystemExit(2)", "Keep only the lines"),
    ],
)
def test_files_that_build_no_config(write, code, message):
    with pytest.raises(InputError, match=message):
        describe(write("script.py", code))


def test_a_copy_of_detectron2_beside_the_code_is_the_one_used(write, tmp_path):
    (tmp_path / "detectron2").symlink_to(Path(detectron2.__file__).parent)
    project = write("space.py", "import detectron2, sys\nprint(detectron2.__file__)\nsys.exit()")
    words = [sys.executable, "-m", "d2trace", "inspect", "--config", "demo", "--import", project]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert printed.startswith(str(tmp_path))


def test_stand_ins_pass_over_the_dummies_of_a_detectron2_that_is_not_compiled(monkeypatch):
    class Dummy(type):
        def __getattr__(cls, name):
            raise ImportError("Cannot import 'detectron2._C'")

    module = sys.modules["detectron2.layers.deform_conv"]
    monkeypatch.setattr(module, "DeformConv", Dummy("DeformConv", (), {}))
    with rewrites_applied(build_model("demo")) as used:
        assert Boxes([]).tensor.shape == (0, 4)
    assert [entry.name for entry in used] == ["Boxes.__init__"]
