"""A defence that faultscope doesn't ship, written against the public interface alone."""

import numpy as np

from faultscope import Defence


class Zeroing(Defence):
    """It notices any change, and zeroes every product's values that are huge or not finite."""

    name = "zeroing"
    overhead_bytes = 3

    def alarm(self, clean, faulty, bits):
        return clean.read(bits[0] // 8, 1) != faulty.read(bits[0] // 8, 1)

    def correct(self, tensor, values, low, high):
        return np.where(np.abs(values) < 50, values, np.float32(0))
