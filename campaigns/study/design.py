"""The study's campaigns: which file each one runs, and with which options."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TEXTS = Path(__file__).parent / "texts"
TOKENS = 97
PRECISION = 0.05
# For the files whose passes or census take longest.
COARSE_PRECISION = 0.1

FAMILIES = {
    "smollm2-135m": "SmolLM2",
    "smollm2-360m": "SmolLM2",
    "smollm2-1.7b": "SmolLM2",
    "gpt2": "GPT-2",
    "pythia-70m": "Pythia",
    "granite-3.1-1b-a400m": "Granite",
}
IN_EVERY_FORMAT = ("smollm2-135m", "gpt2", "pythia-70m")
FORMATS = ("F16", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0", "IQ4_XS")
VARIANTS = ("requantized", "imatrix", "untied", "pure", "overrides")


@dataclass(frozen=True)
class File:
    model: str
    quant: str
    variant: str | None = None

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.model, self.quant, self.variant)))

    @property
    def precision(self) -> float:
        is_costly = self.quant == "F16" or self.model in ("smollm2-1.7b", "granite-3.1-1b-a400m")
        return COARSE_PRECISION if is_costly else PRECISION


@dataclass(frozen=True)
class Campaign:
    file: File
    topic: str | None = None
    """What sets it apart from the run that gives the file's rate."""
    options: dict[str, Any] = field(default_factory=lambda: {"precision": PRECISION})

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.file.name, self.topic)))

    @property
    def seed(self) -> int:
        """Files of one layout would draw the same bits from one seed, and their errors would be alike."""
        return zlib.crc32(self.name.encode())


LARGER = [
    File("smollm2-360m", "Q4_0"),
    File("smollm2-1.7b", "Q4_0"),
    File("granite-3.1-1b-a400m", "Q4_0"),
    File("granite-3.1-1b-a400m", "Q4_K_M"),
]
RANKED = [*(File(model, quant) for model in IN_EVERY_FORMAT for quant in FORMATS), *LARGER]
# The files whose hard failures are broken down by where they lie.
DISSECTED = [*(File(model, "Q4_0") for model in FAMILIES), File("gpt2", "Q6_K"), File("pythia-70m", "Q6_K")]

SAME_LABELLED = {
    plain: [File(plain.model, plain.quant, variant) for variant in VARIANTS]
    for plain in (File("gpt2", "Q4_K_M"), File("smollm2-135m", "Q4_0"))
}

PROBED = (File("smollm2-135m", "Q4_0"), File("gpt2", "Q4_K_M"), File("pythia-70m", "Q4_0"))
PROBES: dict[str, dict[str, Any]] = {
    "dialogue": {"passage": (TEXTS / "dialogue.txt").read_text("utf-8")},
    "code": {"passage": (TEXTS / "code.txt").read_text("utf-8")},
    "32-tokens": {"tokens": 32},
    "256-tokens": {"tokens": 256},
}

EXPONENT_TRIALS = {File(model, "Q4_0"): 800 for model in IN_EVERY_FORMAT}

STRUCK = File("smollm2-135m", "Q4_0")
# Its head is Q8_0, so these are the matrices of its 30 layers.
_MATRICES = {"type": "Q4_0"}
_LAYERS = {"layer": range(30), "defend": "range"}
RUNNING: dict[str, dict[str, Any]] = {
    "matrices": {**_MATRICES, "precision": PRECISION},
    "weights": {**_MATRICES, "defend": "range", "trials": 700},
    "weights-tasks": {**_MATRICES, "tasks": "default", "trials": 160},
    "activation": {**_LAYERS, "at": "activation", "trials": 1500},
    "activation-tasks": {**_LAYERS, "at": "activation", "tasks": "default", "trials": 2000},
    "kv": {**_LAYERS, "at": "kv", "trials": 1500},
    "kv-tasks": {**_LAYERS, "at": "kv", "tasks": "default", "trials": 1500},
}

CAMPAIGNS = [
    *(Campaign(file, None, {"precision": file.precision}) for file in RANKED),
    *(Campaign(file) for variants in SAME_LABELLED.values() for file in variants),
    *(
        Campaign(file, topic, {"precision": PRECISION, **probe})
        for file in PROBED
        for topic, probe in PROBES.items()
    ),
    *(
        Campaign(file, "exponents", {"only": "scale_exponent", "by": "bit", "trials": trials})
        for file, trials in EXPONENT_TRIALS.items()
    ),
    *(Campaign(STRUCK, topic, options) for topic, options in RUNNING.items()),
]
