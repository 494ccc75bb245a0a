"""Upscalers with spandrel's layers and names. tests/real_webui has spandrel's own."""

import torch
from torch import nn
from torch.nn import functional as F

from ..real_webui import make_upscalers


def conv(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Dense(nn.Module):
    def __init__(self, c):
        super().__init__()
        for i in range(4):
            self.add_module(f"conv{i + 1}", nn.Sequential(conv(c + 32 * i, 32), nn.LeakyReLU(0.2)))
        self.conv5 = nn.Sequential(conv(c + 128, c))

    def forward(self, x):
        seen = x
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
            seen = torch.cat([seen, layer(seen)], 1)
        return x + 0.2 * self.conv5(seen)


class Block(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.RDB1, self.RDB2, self.RDB3 = (Dense(c) for _ in range(3))

    def forward(self, x):
        return x + 0.2 * self.RDB3(self.RDB2(self.RDB1(x)))


class Trunk(nn.Module):
    def __init__(self, c, blocks):
        super().__init__()
        self.sub = nn.Sequential(*(Block(c) for _ in range(blocks)), conv(c, c))

    def forward(self, x):
        return x + self.sub(x)


class RrdbNet(nn.Module):
    def __init__(self, blocks=2, width=64, scale=4, unshuffle=1, seed=0):
        super().__init__()
        c, self.scale, self.shuffle_factor = width, scale * unshuffle, unshuffle
        layers = [conv(3 * unshuffle**2, c), Trunk(c, blocks)]
        for _ in range(self.scale.bit_length() - 1):
            layers += nn.Upsample(scale_factor=2), conv(c, c), nn.LeakyReLU(0.2)
        self.model = nn.Sequential(*layers, conv(c, c), nn.LeakyReLU(0.2), conv(c, 3))
        self.load_state_dict(make_upscalers.rrdb("old", blocks, width, scale, unshuffle, seed))

    def forward(self, x):
        return self.model(F.pixel_unshuffle(x, self.shuffle_factor))


class CompactNet(nn.Module):
    def __init__(self, layers=10, width=64, scale=4):
        super().__init__()
        self.num_conv, self.num_feat, self.upscale = layers, width, scale
        self.body, self.upsampler = nn.Sequential(), nn.PixelShuffle(scale)
        for i in range(layers + 1):
            self.body.extend([conv(width if i else 3, width), nn.PReLU(width)])
        self.body.append(conv(width, 3 * scale**2))
        self.load_state_dict(make_upscalers.compact(layers, width, scale)["params"])

    def forward(self, x):
        return self.upsampler(self.body(x)) + F.interpolate(x, scale_factor=self.upscale)
