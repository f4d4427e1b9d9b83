"""Run the study and store what it measured: python -m campaigns.study.measure [WORK_FOLDER]

It resumes where it was stopped. `build` then makes the tables and figures from the stored data alone.
"""

import lzma
import sys
from pathlib import Path

import msgspec

import faultscope
from faultscope.report.jsonout import to_json
from faultscope.zoo import build_file

HERE = Path(__file__).parent
CAMPAIGNS = {
    "exponents": [HERE / "exponents.toml"],
    "heads": [HERE / "heads.toml"],
    "files": sorted(HERE.glob("files/*.toml")),
}
VARIANTS = ("plain", "requantized", "imatrix", "untied", "pure", "overrides")


def run_campaigns(work: Path) -> None:
    for name, specs in CAMPAIGNS.items():
        for spec in specs:
            faultscope.campaign_run(spec, out=work / f"{spec.stem}.db")
        store_rows(name, work)
    store_facts(work)


def store_rows(name: str, work: Path) -> None:
    rows = [row for spec in CAMPAIGNS[name] for row in faultscope.campaign_export(work / f"{spec.stem}.db")]
    (HERE / "data" / f"{name}.jsonl.xz").write_bytes(lzma.compress(msgspec.json.Encoder().encode_lines(rows)))


def store_facts(work: Path) -> None:
    files = {
        model.name: {
            "sha256": model.sha256,
            "n_bytes": model.n_bytes,
            "type_bytes": model.type_bytes,
            "defence_bytes": {name: score.overhead_bytes for name, score in model.defences.items()},
            "device": model.workers[0].baseline.device,
            "cpu_features": model.workers[0].baseline.cpu_features,
            "versions": model.workers[0].baseline.versions,
        }
        for spec in CAMPAIGNS["files"]
        for model in faultscope.campaign_report(work / f"{spec.stem}.db").models
    }
    (HERE / "data" / "files.json").write_text(to_json(files) + "\n")


def compare_variants() -> None:
    """GPT-2's rows are wide enough for K-quants, so its Q4_K_M files really hold the recipe's types."""
    paths = [build_file("gpt2", "Q4_K_M", variant=variant) for variant in VARIANTS]
    speeds = faultscope.bench(paths).models
    found = {}
    for variant, path, speed in zip(VARIANTS, paths, speeds, strict=True):
        scored = faultscope.evaluate(path, against=build_file("gpt2", "F16"), tokens=1024)
        found[variant] = {
            "n_bytes": path.stat().st_size,
            "decode_tokens_per_s": speed.decode_tokens_per_s,
            "decode_ratio": speed.decode_ratio,
            "ppl_ratio": scored.ppl_ratio,
            "ppl_ratio_error": scored.ppl_ratio_error,
            "kl_mean": scored.kl_mean,
            "predicted_hard_rate": faultscope.predict_risk(path).hard_rate,
        }
    (HERE / "data" / "variants.json").write_text(to_json(found) + "\n")


if __name__ == "__main__":
    (HERE / "data").mkdir(exist_ok=True)
    run_campaigns(Path(sys.argv[1] if len(sys.argv) > 1 else "build/study"))
    compare_variants()
