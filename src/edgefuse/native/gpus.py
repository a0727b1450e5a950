"""The cards to compile for, and what their driver runs."""

import ctypes
import re
from typing import NamedTuple

import torch

OLDEST_GPU = (8, 0)
# PyTorch's names in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
}


class GpuTarget(NamedTuple):
    """Machine code for one compute capability and, if `ptx`, code that later cards translate."""

    major: int
    minor: int
    ptx: bool = False

    def __str__(self) -> str:
        return f"sm_{self.major}{self.minor}{'+PTX' if self.ptx else ''}"

    @property
    def flags(self) -> list[str]:
        number = f"{self.major}{self.minor}"
        codes = ("sm", "compute") if self.ptx else ("sm",)
        return [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]


def supported_cards() -> list[tuple[int, int]]:
    """The distinct compute capabilities of this machine's cards, without those that are too old."""
    if torch.version.hip:  # AMD's cards also answer as "cuda", with capabilities of their own
        return []
    cards = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    return sorted(card for card in cards if card >= OLDEST_GPU)


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver is for."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def parse_gpu_targets(arch_list: str) -> list[GpuTarget]:
    """From text such as "8.0;Ada 9.0a+PTX". Cards that are too old for the kernels are left out."""
    words = re.findall(r"[^\s;,\"']+", arch_list)
    return merge_targets([target for word in words for target in _targets_of(word)])


def merge_targets(targets: list[GpuTarget]) -> list[GpuTarget]:
    wanted = {t for t in targets if t.ptx or t._replace(ptx=True) not in targets}
    return sorted(target for target in wanted if target[:2] >= OLDEST_GPU)


def _targets_of(word: str) -> list[GpuTarget]:
    name = word.lower().removesuffix("+ptx")
    ptx = len(name) < len(word)
    # The kernels use none of the instructions that a letter after the number would add.
    if number := re.fullmatch(r"(\d{1,3})\.(\d)[af]?", name):
        return [GpuTarget(int(number[1]), int(number[2]), ptx)]
    if name in _FAMILIES:
        return parse_gpu_targets(_FAMILIES[name] + "+PTX" * (ptx and "+" in name))
    if name == "native":
        cards = supported_cards()
        return [GpuTarget(*card, ptx=card == cards[-1]) for card in cards]
    raise ValueError(
        f"TORCH_CUDA_ARCH_LIST: {word!r} is neither a capability such as 8.6 or 9.0+PTX, "
        "nor a name such as Ampere, Hopper or native"
    )
