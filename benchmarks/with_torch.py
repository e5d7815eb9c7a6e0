"""The workloads in PyTorch, with fused Adam, channels-last and fused attention."""

import torch
import torch.nn.functional as T
from torch import nn

from benchmarks.workloads import RESNET_STAGES


class Apply(nn.Module):
    """`function(x, *parts)` as a module."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def mlp():
    hidden = []
    for features in (784, 512):
        hidden += [nn.Linear(features, 512), nn.ReLU(True), nn.Dropout(0.2)]
    return [*hidden, nn.Linear(512, 10)]


def conv(given, width, size=3, groups=1):
    return [nn.Conv2d(given, width, size, padding=size // 2, groups=groups), nn.ReLU(True)]


def convnet():
    body = [*conv(1, 32), nn.MaxPool2d(2), *conv(32, 64), nn.MaxPool2d(2)]
    return [*body, nn.Flatten(), nn.Dropout(0.5), nn.Linear(7 * 7 * 64, 10)]


def mobile():
    layers = conv(3, 32)
    for given in (32, 64):
        layers += [*conv(given, given, groups=given), *conv(given, 2 * given, 1), nn.MaxPool2d(2)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]


def lstm():
    cell = nn.LSTM(128, 128, batch_first=True)
    cell.bias_hh_l0.requires_grad_(False).zero_()  # the others have one bias
    return [
        nn.Embedding(2000, 128),
        Apply(lambda x, cell: cell(x)[0][:, -1], cell),
        nn.Linear(128, 2),
    ]


def blocks(depth, width, heads, rate):
    def attend(x):
        query, key, value = x.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = T.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)

    def sublayer(grow, middle, shrink):
        first, last = nn.Linear(width, grow * width), nn.Linear(shrink * width, width)
        branch = nn.Sequential(nn.LayerNorm(width), first, middle, last, nn.Dropout(rate))
        return Apply(lambda x, branch: x + branch(x), branch)

    layers = []
    for _ in range(depth):
        layers += [sublayer(3, Apply(attend), 1), sublayer(4, nn.GELU("tanh"), 4)]
    return [*layers, nn.LayerNorm(width)]


def gpt(depth, classes):
    return [nn.Embedding(512, 128), *blocks(depth, 128, 4, 0.1), nn.Linear(128, classes)]


def gpt2():
    table, head = nn.Embedding(50257, 768), nn.Linear(768, 50257, bias=False)
    table.weight = head.weight
    positions = Apply(lambda x, learned: x + learned.weight, nn.Embedding(1024, 768))
    return [table, positions, *blocks(12, 768, 12, 0.0), head]


def resnet50():
    def unit(given, width, size, stride=1):
        return [nn.Conv2d(given, width, size, stride, size // 2, bias=False), nn.BatchNorm2d(width)]

    layers, given = [*unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, first in RESNET_STAGES:
        for index in range(count):
            stride = 1 if index else first
            branch = [*unit(given, width, 1), nn.ReLU(True), *unit(width, width, 3, stride)]
            branch += [nn.ReLU(True), *unit(width, 4 * width, 1)]
            shortcut = [] if index else unit(given, 4 * width, 1, stride)
            sides = nn.Sequential(*branch), nn.Sequential(*shortcut)
            layers.append(Apply(lambda x, a, b: T.relu(a(x) + b(x), True), *sides))
            given = 4 * width
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000)]


def contestant(workload, compiled=False):
    device = "cuda" if workload.half else "cpu"
    torch.backends.cudnn.benchmark = True
    model = nn.Sequential(*globals()[workload.model](*workload.options))
    model = model.to(device, memory_format=torch.channels_last)
    x, y = (torch.from_numpy(a).to(device) for a in workload.batch())
    x, y = x.movedim(-1, 1) if x.ndim == 4 else x, y.long().flatten()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = (torch.optim.AdamW if workload.half else torch.optim.Adam)(params, 1e-3, fused=True)

    def loss(x, y):
        with torch.autocast(device, torch.bfloat16, enabled=workload.half):
            return T.cross_entropy(model(x).flatten(0, -2), y)

    loss = torch.compile(loss) if compiled else loss

    def take(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss(x, y).backward()
            optimizer.step()
        if workload.half:
            torch.cuda.synchronize()

    return sum(param.numel() for param in params), take
