"""Pass this to --import before `sparsercnn`; see docs/projects.md."""

import torchvision

# Sparse R-CNN reads torchvision "0.2x" as older than 0.7, and imports two names that are long
# gone. Inference calls neither.
torchvision.ops._new_empty_tensor = None
torchvision.ops.misc._output_size = None
