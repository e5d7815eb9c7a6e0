"""Architectures of torchvision and timm come in with their values and gradients. Needs the zoo extra."""

import jax
import numpy as np
import pytest
import torch

import nnkit as nk
from tests.interop.peers.imports import arrays, check_import
from tests.support import close, normal

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.sweep

SMALL_VIT = {"img_size": 64, "depth": 2}
TORCHVISION = {
    "alexnet": {},
    "convnext_tiny": {},
    "densenet121": {},
    "efficientnet_b0": {},
    "googlenet": {"aux_logits": False, "init_weights": False, "transform_input": True},
    "deeplabv3_mobilenet_v3_large": {"weights_backbone": None},
    "mnasnet0_5": {},
    "mobilenet_v2": {},
    "regnet_y_400mf": {},
    "resnext50_32x4d": {},
    "shufflenet_v2_x0_5": {},
    "squeezenet1_1": {},
    "swin_v2_t": {},
    "vit_b_32": {"image_size": 64},
}
TIMM = {
    "beit_base_patch16_224": SMALL_VIT,
    "convnextv2_atto": {"drop_path_rate": 0.1},
    "eva02_tiny_patch14_224": {**SMALL_VIT, "patch_size": 16},
    "ghostnet_050": {},
    "mixer_s32_224": {"img_size": 64},
    "mobilevit_xxs": {},
    "poolformer_s12": {},
    "resnest14d": {},
    "resnetblur18": {},
    "test_nfnet": {},
    "tf_efficientnet_lite0": {},
    "vit_tiny_patch16_224": SMALL_VIT,
}


def awake(module):
    """With the statistics of real batches and no weight at zero, so that every layer matters."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
        for _ in range(20):
            module.train()(torch.randn(4, 3, 64, 64))
    return module


@pytest.mark.parametrize("name", [*TORCHVISION, *TIMM])
def test_an_architecture(name):
    torch.manual_seed(0)
    if name in TORCHVISION:
        module = torchvision.models.get_model(name, num_classes=10, **TORCHVISION[name])
    else:
        module = timm.create_model(name, num_classes=10, **TIMM[name])
    module = awake(module)
    if name == "googlenet":  # in float32, rounding moves a few values across a kink
        with jax.enable_x64(True):
            check_import(module.double(), {"x": normal(3, 3, 64, 64, dtype=float)}, tolerance=1e-9)
    else:
        check_import(module, {"x": normal(3, 3, 64, 64)}, rows=1, tolerance=5e-3)


@pytest.mark.download
def test_a_trained_resnet(tmp_path):
    module = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    images = normal(3, 3, 224, 224)
    model, state = nk.from_torch(module.eval(), images[:1])
    nk.save(tmp_path / "resnet.safetensors", model, state)
    logits = nk.compile(*nk.load(tmp_path / "resnet.safetensors"))(images)
    expected = arrays(module(torch.tensor(images)))
    print(f"largest difference of a logit: {np.abs(logits - expected).max():.1e}")
    close(logits, expected, 1e-4)
    with jax.enable_x64(True):  # in float32, rounding turns a few of a million ReLUs the other way
        check_import(module.double(), {"x": np.float64(images[..., :64, :64])}, tolerance=1e-9)
