"""From pixels of any depth to eight bits."""

import numpy as np


def to_eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale by the bits in use, since scans of 10 to 14 bits come in 16-bit files."""
    if pixels.dtype == np.uint8:
        return pixels
    if is_float := pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    black = min(pixels.min().item(), 0)
    bits = int(np.ceil(pixels.max().item() - black)).bit_length()
    white = 1 if is_float and bits <= 1 else 2 ** max(bits, 8) - 1
    brightness = np.subtract(pixels, black, dtype=np.float32)
    brightness *= 1 / white
    return quantised(brightness)


def quantised(brightness: np.ndarray) -> np.ndarray:
    """0 to 1 → uint8."""
    levels = brightness * 255
    return levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8)
