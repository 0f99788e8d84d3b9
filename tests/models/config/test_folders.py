"""`--import PROJECT_FOLDER` finds what a config needs, and leaves the folder as it is."""

import itertools
import shlex
import shutil
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import detectron2
import numpy as np
import pytest
from PIL import Image

from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.config import placeholders
from d2trace.models.config.imports import make_findable
from d2trace.models.config.scripts import run_config

_numbers = itertools.count()
FILES = {
    "configs/own.yaml": f"""
        _BASE_: {zoo.PRESETS / "demo.yaml"}
        MODEL:
          META_ARCHITECTURE: Net_N
          OWN:
            WIDTH: 3
    """,
    "net_N/__init__.py": "",
    "net_N/options.py": """
        from detectron2.config import CfgNode

        def base_options(cfg):
            cfg.MODEL.OWN = CfgNode()
            cfg.MODEL.OWN.WIDTH = cfg.MODEL.OWN.LEVEL = 1

        def add_another_config(cfg):
            cfg.MODEL.OWN.LEVEL *= 5

        def add_unused_config(cfg):
            cfg.MODEL.OWN.LEVEL = -1
    """,
    "net_N/model.py": """
        from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

        @META_ARCH_REGISTRY.register()
        class Net_N(GeneralizedRCNN):
            def __init__(self, cfg):
                super().__init__(cfg)
                with open("data/level.txt") as file:
                    self.own = cfg.MODEL.OWN.WIDTH, cfg.MODEL.OWN.LEVEL, int(file.read())
    """,
    "net_N/board.py": "import a_dashboard_N\ndef show(): pass",
    "data/level.txt": "7",
    "tools/train_net.py": """
        from a_tracker_N import Run
        from detectron2.config import get_cfg
        from net_N.board import show
        from net_N.options import add_another_config, add_unused_config, base_options

        def setup(args):
            cfg = get_cfg()
            base_options(cfg)
            cfg.MODEL.OWN.LEVEL += 1
            add_another_config(cfg)
            cfg.OUTPUT_DIR = args.output
            cfg.merge_from_file(args.config_file)
            return cfg

        log = open(__file__ + ".log", "w")
        raise SystemExit("it ran")
    """,
    "demo.py": """
        from detectron2.config import get_cfg
        cfg = get_cfg()
        cfg.merge_from_file("another.yaml")
    """,
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("path", "meta_path", "path_hooks"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(placeholders._finder, "names", set())
    suffix = f"_{next(_numbers)}"  # modules and registered names outlive a test

    def write(changes=()):
        for name, text in {**FILES, **dict(changes)}.items():
            file = tmp_path / "project" / name.replace("_N", suffix)
            if text is not None:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(textwrap.dedent(text).replace("_N", suffix))
        return tmp_path / "project"

    return write


def model_of(folder, **options):
    return build_model(folder / "configs/own.yaml", zoo.DEMO_WEIGHTS, imports=[folder], **options)


def test_the_folder_is_enough_and_stays_as_it_is(project):
    folder = project()
    before, start = sorted(folder.rglob("*")), Path.cwd()
    assert model_of(folder).own == (3, 10, 7)
    assert sorted(folder.rglob("*")) == before and Path.cwd() == start


def test_with_no_script_the_functions_that_add_the_keys_are_found(project):
    options = """
        from detectron2.config import CfgNode

        def add_own_config(cfg):
            cfg.MODEL.OWN = CfgNode()
            cfg.MODEL.OWN.WIDTH = cfg.MODEL.OWN.LEVEL = 4
    """
    folder = project({"tools/train_net.py": None, "demo.py": None, "net_N/options.py": options})
    assert model_of(folder).own == (3, 4, 7)


def test_scripts_that_fit_equally_well_are_not_guessed_among(project):
    script = FILES["tools/train_net.py"]
    other = script.replace("add_another_config(cfg)", "add_unused_config(cfg)")
    folder = project({"tools/train_net.py": None, "train_a.py": script, "train_b.py": other})
    with pytest.raises(InputError, match=r"--import \S+train_a.py or --import \S+train_b.py"):
        model_of(folder)


def test_a_scripts_name_decides_only_among_those_that_build_the_same_model(project):
    script = FILES["tools/train_net.py"]
    folder = project({"tools/train_longer.py": script + "    def schedule(): pass"})
    assert model_of(folder).own == (3, 10, 7)
    for own in ("def build_model(cfg): pass", "get_cfg.x = 1", "import net_N.model"):
        project({"tools/train_longer.py": f"{script}    {own}"})
        with pytest.raises(InputError, match=r"train_net.py or --import \S+train_longer.py"):
            model_of(folder)


def test_a_module_that_is_imported_only_for_its_effect_is_not_passed_over(project):
    unused = "\n        import patches_N, more_patches_N" + FILES["tools/train_net.py"]
    folder = project({"tools/train_net.py": unused})
    with pytest.raises(InputError, match=r"--without patches_\d+ --without more_patches") as raised:
        model_of(folder)
    left_out = str(raised.value).rpartition("add: ")[2].split()[1::2]
    assert model_of(folder, without=left_out).own == (3, 10, 7)


def test_configs_are_where_its_setup_would_link_them(project):
    pytest.importorskip("pkg_resources")
    config = """
        import pkg_resources
        from PIL import Image

        with open(pkg_resources.resource_filename("net_N", "data/level.txt")) as file:
            model = dict(level=int(file.read()), filter=int(Image.LINEAR))
    """
    folder = project({"configs/own.py": config, "setup.py": "os.symlink(data, package)"})
    make_findable(str(folder))
    assert run_config(folder / "configs/own.py")[0].model == {"level": 7, "filter": Image.BILINEAR}


def test_a_checkout_inside_it_needs_no_install_and_may_read_the_training_command(project):
    inner = {
        "third_party/lib/setup.py": "",
        "third_party/lib/lib_N/__init__.py": "import sys\nARGS = sys.argv",
    }
    folder = project({**inner, "net_N/__init__.py": "from lib_N import ARGS"})
    package = sys.modules[type(model_of(folder)).__module__.partition(".")[0]]
    assert package.ARGS[1:] == ["--config-file", str(folder / "configs/own.yaml")] != sys.argv[1:]


def test_a_checkout_of_detectron2_inside_it_counts_where_it_differs(project):
    inner = {
        "d2/setup.py": "",
        "d2/detectron2/__init__.py": "raise SystemExit",
        "d2/detectron2/config/lazy.py": "",
        "d2/detectron2/structures/masks.py": "class PolygonMasks:\n def area(self): pass",
        "d2/detectron2/config/defaults.py": """
            from .config import CfgNode as CN
            _C = CN({"MODEL": {"ROI_HEADS": {"NMS_THRESH_TEST": 0.25}}})
        """,
    }
    assert model_of(project(inner)).roi_heads.box_predictor.test_nms_thresh == 0.25
    with pytest.raises(InputError, match="has its own detectron2.*\n.*PYTHONPATH=.*d2"):
        model_of(project({**inner, "d2/detectron2/layers/nms.py": "def batched_nms(boxes): pass"}))


def test_a_stock_test_loader_shows_that_images_are_bytes(project):
    unit = ["MODEL.PIXEL_MEAN", "[0.4,0.4,0.4]", "MODEL.PIXEL_STD", "[0.2,0.2,0.2]"]
    with pytest.raises(InputError, match="INPUT.PIXEL_TYPE=uint8"):
        model_of(project(), overrides=unit)
    trainer = """
        from detectron2.engine import DefaultTrainer
        class Trainer(DefaultTrainer): pass
    """
    folder = project({"tools/train_net.py": FILES["tools/train_net.py"] + trainer})
    assert model_of(folder, overrides=unit).d2trace_info.rule.pixel_type == "uint8"
    own_reader = trainer.replace("pass", "build_train_loader = classmethod(print)")
    folder = project({"tools/train_net.py": FILES["tools/train_net.py"] + own_reader})
    with pytest.raises(InputError, match="INPUT.PIXEL_TYPE=uint8"):
        model_of(folder, overrides=unit)


def test_several_copies_of_detectron2_are_not_guessed_among(project):
    files = ("setup.py", "detectron2/__init__.py")
    copies = {f"{name}/{file}": "" for name in ("one", "other") for file in files}
    assert model_of(project(copies)).own == (3, 10, 7)
    with pytest.raises(InputError, match="several copies of detectron2.*one, .*other"):
        model_of(project({"other/detectron2/layers/nms.py": "def batched_nms(boxes): pass"}))


def test_an_import_that_would_write_into_the_folder_is_stopped(project):
    folder = project({"net_N/__init__.py": "open(__file__ + '.txt', 'a').close()"})
    with pytest.raises(InputError, match="was stopped.*__init__.py:1 would change"):
        model_of(folder)
    assert not list(folder.rglob("*.py.txt"))


def test_an_import_that_patches_detectron2_is_never_passed_over(project):
    patching = "import a_dashboard_N\nfrom detectron2 import layers\nlayers.cat = print"
    with pytest.raises(InputError, match="--without a_dashboard_"):
        model_of(project({"net_N/board.py": patching}))


LACKING = {
    "net_N/__init__.py": "import first_N\nfrom . import ops, model",
    "net_N/ops.py": """
        try:
            from net_N import _C
        except ImportError:
            from detectron2.utils import develop
            Attention = develop.create_dummy_class("Attention", "net_N._C")
        try:
            import optional_N
        except ImportError:
            pass
        from second_N.kernels import attention
    """,
}


def test_all_missing_modules_are_named_at_once(project):
    folder = project(
        {**LACKING, "net_N/board.py": "import third_N\n@third_N.jit\ndef show(): pass"}
    )
    with pytest.raises(InputError) as raised:
        model_of(folder)
    message = str(raised.value)
    left_out = message.rpartition("add: ")[2].split()[1::2]
    assert [name.partition("_")[0] for name in left_out] == ["first", "net", "second"]
    assert "4 modules are missing" in message and "Install third_" in message
    assert model_of(folder, without=left_out).own == (3, 10, 7)


def test_what_only_another_version_of_a_library_has_is_missing_too(project):
    old = """
        from detectron2.modeling.roi_heads.fast_rcnn import Outputs_N, FastRCNNOutputLayers
        from detectron2.layers import helper_N
        from detectron2.utils.gone_N import anything
        from . import model

        class Loss(Outputs_N): pass
    """
    folder = project({"net_N/__init__.py": old})
    with pytest.raises(InputError, match="Install the detectron2 that its guide names,") as raised:
        model_of(folder)
    left_out = str(raised.value).rpartition("add: ")[2].split()[1::2]
    assert [name.split(".")[-1].split("_")[0] for name in left_out[:3]] == [
        "Outputs",
        "helper",
        "gone",
    ]
    package = sys.modules[type(model_of(folder, without=left_out)).__module__.partition(".")[0]]
    for unusable in (package.Loss, package.anything):
        with pytest.raises(RuntimeError, match="is needed after all"):
            unusable()


def test_a_left_out_attention_kernel_is_the_projects_pure_form_if_that_is_right(project):
    ops = """
        import torch
        from net_N import _C

        def sampled(values, shapes, places, weights, corners=False):
            total, maps = 0, values[0].permute(1, 2, 0).split(shapes.prod(1).tolist(), 2)
            for level, (one, shape) in enumerate(zip(maps, shapes.tolist())):
                grid, one = 2 * places[0, :, :, level].transpose(0, 1) - 1, one.unflatten(2, shape)
                seen = torch.nn.functional.grid_sample(one, grid, align_corners=corners)
                total = total + torch.einsum("hcqp,qhp->qhc", seen, weights[0, :, :, level])
            return total.flatten(1)[None]

        ms_deform_attn_core_pytorch = sampled

        def attend():
            values, shapes = torch.arange(4.0).view(1, 4, 1, 1), torch.tensor([[2, 2]])
            places, weights = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
            return _C.ms_deform_attn_forward(values, shapes, None, places, weights, 64)
    """
    folder = project({"net_N/ops.py": ops, "net_N/__init__.py": "from . import ops, model"})
    name = next(folder.glob("net_*")).name
    model_of(folder, without=[f"{name}._C"])
    assert (own := sys.modules[name].ops).attend().item() == 1.5
    own.ms_deform_attn_core_pytorch = partial(own.sampled, corners=True)
    with pytest.raises(InputError, match="core_pytorch does not compute what Deformable DETR's"):
        own.attend()
    with pytest.raises(RuntimeError, match="ms_deform_attn_forward is needed after all"):
        sys.modules[name]._C.ms_deform_attn_forward(1, 2, 3, 4, 5, 6)


def test_a_constructor_may_call_detectron2_and_numpy_as_they_were(project):
    old = """
                import numpy as np
                from detectron2.modeling.backbone.resnet import BasicBlock, make_stage
                blocks = make_stage(BasicBlock, 2, first_stride=2, in_channels=4, out_channels=8)
                self.own = [np.int(block.stride) for block in blocks]
    """
    assert model_of(project({"net_N/model.py": FILES["net_N/model.py"] + old})).own == [2, 1]


def test_a_test_loader_that_takes_only_its_own_data_can_be_left_out(project):
    trainer = """
        from detectron2.engine import DefaultTrainer

        class Trainer(DefaultTrainer):
            @classmethod
            def build_test_loader(cls, cfg, name):
                return {"ours": []}[name]
    """
    folder = project({"tools/train_net.py": FILES["tools/train_net.py"] + trainer})
    with pytest.raises(InputError, match="(?s)fails on a trial.*add: --without build_test_loader"):
        model_of(folder)
    assert model_of(folder, without=["build_test_loader"]).own == (3, 10, 7)


def test_a_model_that_needs_cuda_is_told_from_a_fault_of_ours(project):
    forward = """
            def forward(self, inputs):
                raise NotImplementedError
    """
    folder = project({"net_N/model.py": FILES["net_N/model.py"] + forward})
    with pytest.raises(InputError, match=r"itself fails.*NotImplementedError.*model.py:\d+"):
        build_model(folder / "configs/own.yaml", random_weights=True, imports=[folder])


@pytest.mark.slow
def test_a_fork_is_used_and_the_error_gives_the_whole_command(project, tmp_path):
    folder = project(LACKING)
    (fork := folder / "detectron2").mkdir()
    for part in Path(detectron2.__file__).parent.iterdir():
        if not part.name.startswith("_"):
            (fork / part.name).symlink_to(part)
    (fork / "__init__.py").write_text("import for_the_fork\n__version__ = '0.6'\nprint('forked')")
    words = [sys.executable, "-m", "d2trace", "inspect", "--config", folder / "configs/own.yaml"]
    words += ["--import", folder, "--random-weights", "TEST.DETECTIONS_PER_IMAGE", "5"]
    first = subprocess.run(words, capture_output=True, text=True)
    assert first.returncode == 2, first.stderr
    second = subprocess.run(shlex.split(first.stderr.splitlines()[-1]), capture_output=True)
    assert second.returncode == 0 and second.stdout.startswith(b"forked"), second.stderr


def test_a_fork_is_not_passed_over_for_the_detectron2_that_is_in_use(project):
    with pytest.raises(InputError, match="has its own detectron2.*\n.*PYTHONPATH="):
        model_of(project({"detectron2/__init__.py": "", "detectron2/config/lazy.py": ""}))


def test_an_old_fork_is_passed_over_unless_the_project_has_changed_its_models(project):
    old = {
        "detectron2/__init__.py": "raise SystemExit",
        "detectron2/structures/boxes.py": Path(detectron2.structures.boxes.__file__).read_text(),
        "detectron2/config/defaults.py": """
            from .config import CfgNode as CN
            _C = CN({"MODEL": {"ROI_HEADS": {"NMS_THRESH_TEST": 0.25, "OWN_KEY": 1}}})
        """,
    }
    model = model_of(project(old), overrides=["MODEL.ROI_HEADS.OWN_KEY", "2"])
    assert model.roi_heads.box_predictor.test_nms_thresh == 0.25
    assert "OWN_KEY" not in detectron2.config.get_cfg().MODEL.ROI_HEADS
    with pytest.raises(InputError, match="has its own detectron2"):
        model_of(project({**old, "detectron2/layers/nms.py": "def batched_nms(boxes): pass"}))


def test_names_that_libraries_have_dropped_are_back_while_it_is_imported(project):
    old = "from PIL import Image\nimport numpy as np\nOLD = Image.LINEAR, np.float"
    model = model_of(project({"net_N/__init__.py": old}))
    found = sys.modules[type(model).__module__.partition(".")[0]].OLD
    assert found == (Image.BILINEAR, float)
    assert "float" not in vars(np)


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_no_stand_in_hides_what_a_fork_has_changed(project, tmp_path, is_old):
    folder = project()
    shutil.copytree(Path(detectron2.__file__).parent, fork := folder / "detectron2")
    if is_old:
        for later in ("config/lazy.py", "config/instantiate.py", *fork.glob("_C*")):
            (fork / later).unlink()
        (fork / "config/__init__.py").write_text(
            "from .config import CfgNode, configurable, get_cfg"
        )
    text = (file := fork / "modeling/poolers.py").read_text()
    file.write_text(text.removesuffix("\n") + " * 0.9\n")  # in its last line, `return output`
    words = [sys.executable, "-m", "d2trace", "trace", "--config", "demo", "--import", folder]
    run = subprocess.run([*words, "--output", tmp_path / "out"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rewrites = Manifest.read(tmp_path / "out").rewrites
    assert "ROIPooler.forward" not in rewrites and "Boxes.clip" in rewrites
