"""A torch VAE with the WebUI's names and arithmetic, to compare engines with."""

from torch import Tensor, nn
from torch.nn import functional as F

from ..networks.vae import DecoderArchitecture, EncoderArchitecture
from ..program.shapes import GROUPS
from .torch_unet import Upsample, conv


def norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(GROUPS, channels, eps=1e-6)


class Residual(nn.Module):
    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(inputs), conv(inputs, channels)
        self.norm2, self.conv2 = norm(channels), conv(channels, channels)
        self.nin_shortcut = nn.Identity() if inputs == channels else conv(inputs, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = norm(channels)
        self.q, self.k, self.v, self.proj_out = (conv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = (part(h).flatten(2).transpose(1, 2) for part in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q.contiguous(), k.contiguous(), v.contiguous())
        return x + self.proj_out(mixed.transpose(1, 2).reshape(x.shape))


class Downsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


def chain(**modules: nn.Module) -> nn.Sequential:
    sequence = nn.Sequential()
    for name, module in modules.items():
        sequence.add_module(name, module)
    return sequence


def middle(c: int) -> nn.Sequential:
    return chain(block_1=Residual(c, c), attn_1=Attention(c), block_2=Residual(c, c))


def blocks(inputs: int, width: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(width if index else inputs, width) for index in range(count)))


class Decoder(nn.Module):
    def __init__(self, a: DecoderArchitecture) -> None:
        super().__init__()
        c = a.widths[0]
        self.conv_in, self.mid, self.up = conv(a.latent, c), middle(c), nn.ModuleList()
        for width, _, upsample in a.levels():
            last = Upsample(width) if upsample else nn.Identity()
            self.up.insert(0, chain(block=blocks(c, width, a.repeats), upsample=last))
            c = width
        self.norm_out, self.conv_out = norm(c), conv(c, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.conv_in(x))
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(x)))


class Encoder(nn.Module):
    def __init__(self, a: EncoderArchitecture) -> None:
        super().__init__()
        c = a.widths[-1]
        self.conv_in, self.down = conv(3, c), nn.Sequential()
        for width, _, downsample in a.levels():
            last = Downsample(width) if downsample else nn.Identity()
            self.down.append(chain(block=blocks(c, width, a.repeats), downsample=last))
            c = width
        self.mid, self.norm_out, self.conv_out = middle(c), norm(c), conv(c, 2 * a.latent)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_out(F.silu(self.norm_out(self.mid(self.down(self.conv_in(x))))))
