"""Measure the Pythia and Granite flips that `risk_accuracy.py` uses: python -m benchmarks.risk_flips FOLDER

They are drawn uniformly, so no prediction has a part in choosing them. It takes about two hours of one core,
and carries on from the results files in FOLDER.
"""

import lzma
import sys
from pathlib import Path

import msgspec

from faultscope import campaign_export, campaign_run

STORED = Path(__file__).parent / "risk_flips.jsonl.xz"
CAMPAIGNS = (
    ("pythia-70m", "Q8_0", "scale_exponent", 1500),
    ("pythia-70m", "Q4_K_M", "scale_exponent", 1500),
    ("pythia-70m", "Q4_0", "scale_exponent", 1500),
    ("pythia-70m", "F16", "float_exponent", 1000),
    ("granite-3.1-1b-a400m", "Q4_K_M", "scale_exponent", 1619),
    ("granite-3.1-1b-a400m", "Q4_0", "scale_exponent", 1450),
)


def main(folder: Path) -> None:
    rows = []
    for model, quant, bit_class, trials in CAMPAIGNS:
        results = folder / f"{model}-{quant}.{bit_class}.db"
        options = {"only": bit_class, "trials": trials, "seed": 7, "sampling": "uniform"}
        campaign_run(f"zoo:{model}/{quant}", out=results, risk=False, defences=False, **options)
        rows += campaign_export(results)
    STORED.write_bytes(lzma.compress(msgspec.json.Encoder().encode_lines(rows)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
