"""The workloads in PyTorch, with fused Adam, channels-last and fused attention."""

import torch
import torch.nn.functional as T
from torch import nn

from benchmarks.workloads import MOBILE_STAGES, RESNET_STAGES, SMALL_STAGES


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


def residual(*layers):
    return Apply(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def attend(x, heads, **options):
    """Attention, from the query, key and value side by side."""
    query, key, value = x.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return T.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2).flatten(2)


def expand(width, approximate="none"):
    return [nn.Linear(width, 4 * width), nn.GELU(approximate), nn.Linear(4 * width, width)]


def positions(length, width):
    return Apply(lambda x, learned: x + learned.weight, nn.Embedding(length, width))


def blocks(depth, width, heads, rate, causal=True, project=nn.Linear):
    layers = []
    for _ in range(depth):
        mix = Apply(lambda x: attend(x, heads, is_causal=causal))
        attention = [project(width, 3 * width), mix, nn.Linear(width, width)]
        for branch in (attention, expand(width, "tanh")):
            layers.append(residual(nn.LayerNorm(width), *branch, nn.Dropout(rate)))
    return [*layers, nn.LayerNorm(width)]


def gpt(depth, classes):
    return [nn.Embedding(512, 128), *blocks(depth, 128, 4, 0.1), nn.Linear(128, classes)]


def gpt2():
    table, head = nn.Embedding(50257, 768), nn.Linear(768, 50257, bias=False)
    table.weight = head.weight
    return [table, positions(1024, 768), *blocks(12, 768, 12, 0.0), head]


def vit():
    patches = [nn.Conv2d(3, 192, 4, 4), Apply(lambda x: x.movedim(1, -1).flatten(1, 2))]
    body = [positions(64, 192), *blocks(4, 192, 3, 0.0, causal=False)]
    return [*patches, *body, Apply(lambda x: x.mean(1)), nn.Linear(192, 10)]


def bert(vocabulary, length, depth, width):
    def encode(ids, start, *layers):
        x = start(ids)
        mask = (ids > 0)[:, None, None]
        for project, output, rest in layers:
            mixed = attend(project(x), width // 64, attn_mask=mask, dropout_p=0.1)
            x = rest(x + T.dropout(output(mixed), 0.1))
        return x[:, 0]

    def layer():
        feed = residual(*expand(width), nn.Dropout(0.1))
        rest = nn.Sequential(nn.LayerNorm(width), feed, nn.LayerNorm(width))
        return nn.ModuleList([nn.Linear(width, 3 * width), nn.Linear(width, width), rest])

    start = [nn.Embedding(vocabulary, width), positions(length, width), nn.LayerNorm(width)]
    layers = (layer() for _ in range(depth))
    return [Apply(encode, nn.Sequential(*start), *layers), nn.Linear(width, 2)]


class Adapted(nn.Module):
    """The query, key and value, with LoRA on the first and the last."""

    def __init__(self, given, width):
        super().__init__()
        self.base = nn.Linear(given, width)
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.Linear(given, 8, bias=False), nn.Linear(8, given, bias=False))
            for _ in range(2)
        )

    def forward(self, x):
        query, key, value = self.base(x).chunk(3, -1)
        to_query, to_value = (2 * adapter(x) for adapter in self.adapters)
        return torch.cat([query + to_query, key, value + to_value], -1)


def lora():
    body = blocks(4, 512, 8, 0.0, project=Adapted)
    model = nn.Sequential(nn.Embedding(1000, 512), *body, nn.Linear(512, 1000))
    for name, param in model.named_parameters():
        param.requires_grad_("adapters" in name)
    return [model]


def recommender():
    def both(ids, users, items):
        return torch.cat([users(ids[:, 0]), items(ids[:, 1])], 1)

    tables = (nn.Embedding(200_000, 64) for _ in range(2))
    return [Apply(both, *tables), nn.Linear(128, 256), nn.ReLU(True), nn.Linear(256, 5)]


def unet():
    def stage(given, width):
        convs = (nn.Conv2d(channels, width, 3, padding=1) for channels in (given, width))
        return [part for conv in convs for part in (conv, nn.GroupNorm(8, width), nn.SiLU(True))]

    def level(given, width, inner):
        below = nn.Sequential(
            nn.MaxPool2d(2), *inner, nn.ConvTranspose2d(2 * width, width, 4, 2, 1)
        )
        join = Apply(lambda x, below: torch.cat([below(x), x], 1), below)
        return [*stage(given, width), join, *stage(2 * width, width)]

    body = level(3, 32, level(32, 64, stage(64, 128)))
    return [*body, nn.Conv2d(32, 4, 1), Apply(lambda x: x.movedim(1, -1))]


def convnext():
    def on_images(conv):
        return Apply(lambda x, conv: conv(x.movedim(-1, 1)).movedim(1, -1), conv)

    layers = [Apply(lambda x: x.movedim(1, -1))]
    for given, width, patch in ((3, 96, 4), (96, 192, 2)):
        layers += [on_images(nn.Conv2d(given, width, patch, patch)), nn.LayerNorm(width)]
        for _ in range(3):
            mix = on_images(nn.Conv2d(width, width, 7, padding=3, groups=width))
            scale = Apply(lambda x, gains: x * gains.weight, nn.Embedding(1, width))
            layers.append(residual(mix, nn.LayerNorm(width), *expand(width), scale))
    return [*layers, Apply(lambda x: x.mean((1, 2))), nn.LayerNorm(192), nn.Linear(192, 10)]


def unit(given, width, size, stride=1, groups=1):
    conv = nn.Conv2d(given, width, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(width)]


def joined(branch, shortcut):
    sides = nn.Sequential(*branch), nn.Sequential(*shortcut)
    return Apply(lambda x, a, b: T.relu(a(x) + b(x), True), *sides)


def resnet():
    layers = [*unit(3, 32, 3), nn.ReLU(True)]
    for width, stride in SMALL_STAGES:
        given = width // stride
        branch = [*unit(given, width, 3, stride), nn.ReLU(True), *unit(width, width, 3)]
        layers.append(joined(branch, [] if stride == 1 else unit(given, width, 1, stride)))
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]


def resnet50():
    layers, given = [*unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, first in RESNET_STAGES:
        for index in range(count):
            stride = 1 if index else first
            branch = [*unit(given, width, 1), nn.ReLU(True), *unit(width, width, 3, stride)]
            branch += [nn.ReLU(True), *unit(width, 4 * width, 1)]
            shortcut = [] if index else unit(given, 4 * width, 1, stride)
            layers.append(joined(branch, shortcut))
            given = 4 * width
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000)]


def mobilenet():
    layers, given = [*unit(3, 32, 3, 2), nn.ReLU6(True)], 32
    for width, stride in MOBILE_STAGES:
        wide = 4 * given
        branch = [*unit(given, wide, 1), nn.ReLU6(True), *unit(wide, wide, 3, stride, wide)]
        branch += [nn.ReLU6(True), *unit(wide, width, 1)]
        layers += [residual(*branch)] if width == given else branch
        given = width
    layers += [*unit(given, 256, 1), nn.ReLU6(True)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)]


def seq2seq():
    def translate(ids, encoder, start, *layers):
        memory, x = encoder(ids), start(ids)
        for attention, to_query, to_pair, output, feed in layers:
            x = attention(x)
            query = to_query(x).unflatten(-1, (4, -1)).transpose(1, 2)
            key, value = to_pair(memory).unflatten(-1, (2, 4, -1)).permute(2, 0, 3, 1, 4)
            mixed = T.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            x = feed(x + T.dropout(output(mixed), 0.1))
        return x

    def embed():
        return nn.Sequential(nn.Embedding(4000, 256), positions(64, 256))

    def layer():
        attention, feed, _ = blocks(1, 256, 4, 0.1)
        to_query = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256))
        return nn.ModuleList([attention, to_query, nn.Linear(256, 512), nn.Linear(256, 256), feed])

    encoder = nn.Sequential(embed(), *blocks(2, 256, 4, 0.1, causal=False))
    body = Apply(translate, encoder, embed(), layer(), layer())
    return [body, nn.LayerNorm(256), nn.Linear(256, 4000)]


def densenet():
    def normed(given, width, size):
        conv = nn.Conv2d(given, width, size, padding=size // 2, bias=False)
        return [nn.BatchNorm2d(given), nn.ReLU(True), conv]

    layers, given = [nn.Conv2d(3, 32, 3, padding=1)], 32
    for width in (64, 96, 128):
        for _ in range(3):
            grow = nn.Sequential(*normed(given, 64, 1), *normed(64, 16, 3))
            layers.append(Apply(lambda x, grow: torch.cat([x, grow(x)], 1), grow))
            given += 16
        layers += [*normed(given, width, 1), nn.AvgPool2d(2)]
        given = width
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]


def vgg():
    layers = []
    for given, width in ((3, 64), (64, 128), (128, 256)):
        layers += [*conv(given, width), *conv(width, width), nn.MaxPool2d(2)]
    head = [nn.Linear(4096, 256), nn.ReLU(True), nn.Dropout(0.5), nn.Linear(256, 100)]
    return [*layers, nn.Flatten(), *head]


def tagger():
    cells = nn.GRU(96, 128, 2, batch_first=True, bidirectional=True)
    return [nn.Embedding(5000, 96), Apply(lambda x, cells: cells(x)[0], cells), nn.Linear(256, 17)]


def tcn():
    layers = [Apply(lambda x: x.transpose(1, 2)), nn.Conv1d(8, 64, 1)]
    for dilation in (1, 2, 4, 8, 16, 32):
        causal = nn.ZeroPad1d((4 * dilation, 0)), nn.Conv1d(64, 64, 5, dilation=dilation)
        layers.append(residual(*causal, nn.ReLU(True), nn.Dropout(0.1)))
    return [*layers, Apply(lambda x: x.mean(2)), nn.Linear(64, 6)]


def mixer():
    swap = Apply(lambda x: x.transpose(1, 2))
    layers = [nn.Conv2d(3, 128, 8, 8), Apply(lambda x: x.movedim(1, -1).flatten(1, 2))]
    for _ in range(4):
        tokens = [swap, nn.Linear(64, 128), nn.GELU("tanh"), nn.Linear(128, 64), swap]
        layers += [residual(nn.LayerNorm(128), *part) for part in (tokens, expand(128, "tanh"))]
    return [*layers, Apply(lambda x: x.mean(1)), nn.Linear(128, 10)]


def tabular():
    def block():
        hidden = [nn.Linear(256, 512), nn.ReLU(True), nn.Dropout(0.1)]
        return residual(nn.BatchNorm1d(256), *hidden, nn.Linear(512, 256))

    return [nn.Linear(100, 256), block(), block(), block(), nn.Linear(256, 7)]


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
