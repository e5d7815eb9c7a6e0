"""ResNet: stages of residual blocks of convolutions."""

from collections.abc import Sequence

import numpy as np

import nnkit as nk
from nnkit import checks
from nnkit.models.families import links
from nnkit.models.families.config import Config, Options
from nnkit.models.families.family import FAMILIES, Family, HeadSpec, image_architectures
from nnkit.models.families.parts import Outputs, pooled_outputs


def resnet(
    *,
    classes: int | None = 1000,
    channels: int = 3,
    stem: int = 64,
    widths: Sequence[int] = (256, 512, 1024, 2048),
    depths: Sequence[int] = (3, 4, 6, 3),
    bottleneck: bool = True,
    first_stride: int = 1,
) -> Outputs:
    """ResNet, by default with 50 layers. Without `classes` it gives `{"hidden": ..., "pooled": ...}`."""
    x = nk.input("images", (None, None, None, channels))
    x = x >> _conv_norm("stem", stem, 7, 2) >> nk.relu() >> nk.max_pool(3, strides=2, padding=1)
    input_width = stem
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        stride = 2 if stage else first_stride
        for index in range(checks.layer_count("A depth", depth, minimum=0)):
            x = x >> _block(f"stage_{stage}/{index}", input_width, width, stride, bottleneck)
            input_width, stride = width, 1
    return pooled_outputs(x, x >> nk.global_avg_pool(name="pooled"), classes)


def _conv_norm(name: str, width: int, size: int, stride: int = 1) -> nk.Fragment:
    conv = nk.conv(
        width, size, strides=stride, padding=size // 2, use_bias=False, kernel_init="he_normal"
    )
    return nk.block(conv >> nk.batch_norm(), name=name)


def _block(name: str, input_width: int, width: int, stride: int, bottleneck: bool) -> nk.Fragment:
    if bottleneck:
        branch = _conv_norm("0", width // 4, 1) >> nk.relu()
        branch = branch >> _conv_norm("1", width // 4, 3, stride) >> nk.relu()
        branch = branch >> _conv_norm("2", width, 1)
    else:
        branch = _conv_norm("0", width, 3, stride) >> nk.relu() >> _conv_norm("1", width, 3)
    keeps_shape = input_width == width and stride == 1
    skip = nk.identity() if keeps_shape else _conv_norm("shortcut", width, 1, stride)
    return nk.block(lambda x: nk.add(x >> branch, x >> skip) >> nk.relu(), name=name)


OPTIONS = {
    "num_channels": "channels",
    "embedding_size": "stem",
    "hidden_sizes": "widths",
    "depths": "depths",
}
FIXED = {"hidden_act": "relu", "downsample_in_bottleneck": False}
CONV_NORM = {"convolution": links.linear("conv_0/"), "normalization": links.norm("batch_norm_0")}
TENSORS = {
    **links.within("embedder.embedder", "stem", CONV_NORM),
    **links.within("encoder.stages.{}.layers.{}.layer.{}", "stage_{}/{}/{}", CONV_NORM),
    **links.within("encoder.stages.{}.layers.{}.shortcut", "stage_{}/{}/shortcut", CONV_NORM),
}
CLASSIFIER = {"classifier.1": links.linear("classifier/")}
ARCHITECTURES = image_architectures("ResNet", "resnet.", CLASSIFIER)
SPARE = r".*\.num_batches_tracked"


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    return {
        "bottleneck": config.choice("layer_type", ["bottleneck", "basic"]) == "bottleneck",
        "first_stride": 2 if config.get("downsample_in_first_stage") else 1,
    }


def _add_batch_counts(config: dict[str, object], tensors: dict[str, np.ndarray]) -> None:
    """PyTorch's batch norm has a count of batches, which nnkit's has no use for."""
    for name in [name for name in tensors if name.endswith(".running_var")]:
        tensors[name.replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)


FAMILIES["resnet"] = Family(
    resnet, OPTIONS, ARCHITECTURES, TENSORS, FIXED, SPARE, _derive, complete=_add_batch_counts
)
