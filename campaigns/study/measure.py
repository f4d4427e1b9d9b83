"""Run the study and store what it measured: python -m campaigns.study.measure [--work FOLDER] [NAME...]

A NAME is a campaign's, or a glob such as 'gpt2-*'. The same command resumes from the results files in FOLDER.
`build` then makes the tables and figures from the stored data alone.
"""

import argparse
import contextlib
import os
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import msgspec

import faultscope
from campaigns.study import stored
from campaigns.study.design import CAMPAIGNS, SAME_LABELLED, TOKENS, Campaign, File
from faultscope.quality.ranking import Ranking
from faultscope.zoo import build_file


def path_of(file: File) -> Path:
    if file.variant == "imatrix":
        # The stored results are of files whose matrix was computed on the probe's passage.
        text = Path(faultscope.__file__).with_name("engine") / "passage.txt"
        return Path(faultscope.zoo_build(file.model, quant=file.quant, imatrix_text=text).files[0])
    return build_file(file.model, file.quant, variant=file.variant)


def run(campaign: Campaign, work: Path) -> None:
    file, results = campaign.file, work / f"{campaign.name}.db"
    source = path_of(file) if file.variant else f"zoo:{file.model}/{file.quant}"
    options = {"tokens": TOKENS, "seed": campaign.seed, "workers": 1, "threads": 1} | campaign.options
    faultscope.campaign_run(source, out=results, **options)
    stored.store_campaign(campaign.name, results)
    print(f"Stored {campaign.name}", flush=True)


def score(plain: File, work: Path) -> None:
    """The quality of a file and its variants, on the long text, from which no importance matrix is made."""
    result = work / f"{plain.name}-quality.json"
    if not result.exists():
        paths = [path_of(file) for file in (File(plain.model, "F16"), plain, *SAME_LABELLED[plain])]
        # By their bare names, so that the result holds none of this machine's paths.
        base, *names = (path.name for path in paths)
        with contextlib.chdir(paths[0].parent):
            ranking = faultscope.evaluate(names, against=base, long=True, threads=1)
        result.write_bytes(msgspec.json.encode(ranking))
    stored.store_quality(plain, msgspec.json.decode(result.read_bytes(), type=Ranking))
    print(f"Stored {plain.name}-quality", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME")
    parser.add_argument("--work", type=Path, default=Path("build/study"), metavar="FOLDER")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="Campaigns at once, a core each.")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    jobs = {campaign.name: partial(run, campaign, work) for campaign in CAMPAIGNS}
    jobs |= {f"{plain.name}-quality": partial(score, plain, work) for plain in SAME_LABELLED}
    chosen = {name: job for glob in arguments.names for name, job in jobs.items() if fnmatch(name, glob)}
    if not chosen:
        parser.error(f"No campaign has such a name. They are: {', '.join(jobs)}")
    work.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for future in [pool.submit(job) for job in chosen.values()]:
            future.result()


if __name__ == "__main__":
    main()
