"""What `verify --server --baseline` catches on a real server, and whether it is silent on a sound one.

For each flip, the server loads a flipped file, the file is mended, and the server is checked. Flips are drawn
from the exponents of the layers' scales, where nearly all hard failures lie, and judged by `inject`'s rules.
The sound server is checked while other clients keep it generating. The server is started here, on loopback.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import requests

from faultscope import FaultscopeError, Session, open_model, verify
from faultscope.zoo import build_file

WORDS = "river stone market letter winter engine garden music window doctor island bread".split()  # noqa: SIM905


class RunningServer:
    """One of the two programs, on a private copy of a model. Neither maps it, so mending it cures neither."""

    def __init__(self, program: str, model: Path, folder: Path, threads: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.url, self._program, self._threads = f"http://127.0.0.1:{self._port}", program, threads
        self._is_ollama, self._process = "ollama" in Path(program).name, None
        self._environment = os.environ | {
            "HOME": str(folder),
            "OLLAMA_HOST": self.url,
            "OLLAMA_MODELS": str(folder / "store"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": "4",
            "OLLAMA_CONTEXT_LENGTH": "512",
        }
        self.file = Path(shutil.copyfile(model, folder / "model.gguf"))
        if self._is_ollama:
            self._start("serve", ready_at="/api/version")
            recipe = folder / "Modelfile"
            recipe.write_text(f"FROM {self.file}\nPARAMETER num_thread {threads}\nPARAMETER use_mmap false\n")
            create = [program, "create", "model", "-f", recipe]
            subprocess.run(create, env=self._environment, check=True, capture_output=True)
            self.file = max((folder / "store" / "blobs").iterdir(), key=lambda blob: blob.stat().st_size)

    def _start(self, *arguments: object, ready_at: str) -> None:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(
            [self._program, *map(str, arguments)], env=self._environment, **quiet
        )
        while self._process.poll() is None:
            with contextlib.suppress(requests.ConnectionError):
                if self._request("GET", ready_at).ok:
                    return
            time.sleep(0.1)
        raise SystemExit(f"{self._program} ended with status {self._process.returncode}.")

    def _request(self, method: str, path: str, **body: object) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, json=body or None)

    def load(self) -> None:
        if self._is_ollama:
            self._request("POST", "/api/generate", model="model", keep_alive=0)
            while self._request("GET", "/api/ps").json()["models"]:
                time.sleep(0.05)
            self._request("POST", "/api/generate", model="model", keep_alive=-1).raise_for_status()
        else:
            self.close()
            options = ["--no-mmap", "--no-warmup", "-c", 2048, "-t", self._threads, "--port", self._port]
            self._start("-m", self.file, *options, ready_at="/health")

    def generate(self, prompt: str, n_tokens: int) -> None:
        if self._is_ollama:
            self._request(
                "POST", "/api/generate", model="model", prompt=prompt, options={"num_predict": n_tokens}
            )
        else:
            self._request("POST", "/completion", prompt=prompt, n_predict=n_tokens)

    def close(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()


def flip(path: Path, bit: int) -> None:
    with path.open("r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def flips_by_outcome(model: Path, n_drawn: int, threads: int) -> dict[str, list[int]]:
    bits = open_model(model).bits(only="scale_exponent", tensor="blk.*").sample(n_drawn)
    found = defaultdict(list)
    with Session(model, threads=threads) as session:
        for bit, trial in zip(bits, session.measure(bits), strict=True):
            found["hard" if trial.outcome.hard else trial.outcome.value].append(bit)
    return found


def checked(model: Path, server: RunningServer, baseline: Path) -> tuple[str, float]:
    """The verdict, and the drift as a share of the tolerance."""
    try:
        result = verify(model, server=server.url, baseline=baseline)
    except FaultscopeError as error:
        print(f"  {error}", flush=True)
        return "not done", 0.0
    return "silent" if result.agrees else "alarm", result.drift.error / result.drift.tolerance


@contextlib.contextmanager
def other_clients(server: RunningServer, n_clients: int) -> Iterator[None]:
    done = threading.Event()

    def chat(seed: int) -> None:
        rng = random.Random(seed)
        while not done.is_set():
            server.generate(" ".join(rng.choices(WORDS, k=rng.randint(1, 12))), rng.randint(4, 40))

    clients = [threading.Thread(target=chat, args=(seed,)) for seed in range(n_clients)]
    for client in clients:
        client.start()
    try:
        yield
    finally:
        done.set()
        for client in clients:
            client.join()


def measure_flips(model: Path, server: RunningServer, baseline: Path, flips: dict[str, list[int]]) -> None:
    for outcome, bits in sorted(flips.items(), key=lambda item: item[0] != "hard"):
        verdicts = Counter()
        for bit in bits:
            flip(server.file, bit)
            server.load()
            flip(server.file, bit)
            verdicts[checked(model, server, baseline)[0]] += 1
        target = "; target 99%" if outcome == "hard" else ""
        print(f"{outcome} flips: {verdicts['alarm']} of {len(bits)} caught{target}", flush=True)


def measure_false_alarms(model: Path, server: RunningServer, baseline: Path, n_checks: int) -> None:
    server.load()
    checks = []
    with other_clients(server, n_clients=2):
        for count in range(1, n_checks + 1):
            checks.append(checked(model, server, baseline))
            if count % 10 == 0 or count == n_checks:
                verdicts, shares = Counter(verdict for verdict, _ in checks), [share for _, share in checks]
                print(
                    f"false alarms under other requests: {verdicts['alarm']} in {count} checks, "
                    f"{verdicts['not done']} not done; target 0. The drift was "
                    f"{statistics.median(shares):.2f} of the tolerance in the median, "
                    f"and {max(shares):.2f} at most",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of llama-server or of ollama")
    parser.add_argument("--model", type=Path, help="a quantized GGUF; by default SmolLM2-135M in Q4_K_M")
    parser.add_argument("--drawn", type=int, default=1000, help="flips to draw and judge")
    parser.add_argument("--flips", type=int, default=100, help="of those, the most to serve for each outcome")
    parser.add_argument("--checks", type=int, default=200, help="checks of the sound server")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    model = arguments.model or build_file("smollm2-135m", "Q4_K_M")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(
            RunningServer(arguments.program, model, Path(folder), arguments.threads)
        ) as server,
    ):
        baseline = Path(folder) / "baseline.json"
        server.load()
        healthy = verify(model, server=server.url, record=baseline, threads=arguments.threads)
        repeatable = json.loads(baseline.read_text("utf-8"))["repeatable"]
        print(f"{healthy.compared['file']}: {healthy.drift}; repeatable: {repeatable}", flush=True)
        if arguments.drawn:
            drawn = flips_by_outcome(model, arguments.drawn, arguments.threads)
            print("drawn:", {outcome: len(bits) for outcome, bits in drawn.items()}, flush=True)
            flips = {outcome: bits[: arguments.flips] for outcome, bits in drawn.items()}
            measure_flips(model, server, baseline, flips)
        measure_false_alarms(model, server, baseline, arguments.checks)


if __name__ == "__main__":
    main()
