"""Measure the probe: its tracing beside detect_anomaly, and a repeated probe beside plain python.

Usage: python server/tools/bench_probe.py [--rounds N]

Tracing is the CPU time of a forward and backward pass on one thread, each way in a fresh process. A repeated
probe is the wall time from the request to the result, with the standby process ready, as in an editor.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradsight.engine.analysis import Analysis
from gradsight.engine.settings import ProbeSettings, Settings
from gradsight.probe.entry import request_for
from gradsight.probe.result import result_of
from gradsight.probe.runner import Prober
from gradsight.project.files import Project

MODELS = {
    "small MLP": ("nn.Sequential(*[m for _ in range(12) for m in (nn.Linear(16, 16), nn.ReLU())])", (8, 16)),
    "convolutions": (
        "nn.Sequential(*[m for _ in range(8) for m in "
        "(nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU())])",
        (8, 16, 16, 16),
    ),
    "transformer": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 4)",
        (8, 32, 64),
    ),
    "unrolled cell": ("Unrolled()", (64, 8, 16)),
}
# Each optimizer steps only once, so that the probe does not stop.
TIMED = """
import contextlib, statistics, sys, time, torch
from torch import nn

class Unrolled(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
    def forward(self, rows):
        state = rows[0]
        for row in rows:
            state = torch.tanh(super().forward(state) + row)
            state = state / state.norm(dim=1, keepdim=True)
        return state

torch.set_num_threads(1)
models = [MODELS]
optimizers = [torch.optim.AdamW(model.parameters()) for model, _ in models]
with torch.autograd.detect_anomaly() if "anomaly" in sys.argv else contextlib.nullcontext():
    for (model, shape), optimizer in zip(models, optimizers):
        x, times = torch.randn(shape), []
        for _ in range(15):
            start = time.process_time()
            out = model(x)
            nn.functional.mse_loss(out, torch.zeros_like(out)).backward()
            times.append(time.process_time() - start)
        optimizer.step()
        optimizer.zero_grad()
        print("seconds", statistics.median(times), flush=True)
"""
SMALL_SCRIPT = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
optimizer = torch.optim.Adam(model.parameters())
for x, y in zip(torch.randn(10, 32, 20), torch.randint(5, (10, 32))):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
"""
SETTINGS = Settings(probe=ProbeSettings(device="cpu", timeout=600))


def probe(prober: Prober, script: Path) -> str:
    analysis = Analysis(Project(script.parent))
    report = prober.run(request_for(analysis, script, SETTINGS, Path(sys.executable), script.parent))
    result = result_of(report, analysis)
    if result.verdict != "passed":
        raise SystemExit(f"{result.reason}\n{report.output}")
    return report.output


def plain(script: Path, *args: str) -> str:
    return subprocess.run([sys.executable, script, *args], check=True, capture_output=True, text=True).stdout


def bench_tracing(folder: Path, rounds: int) -> None:
    script = folder / "timed.py"
    script.write_text(
        TIMED.replace("MODELS", ", ".join(f"({code}, {shape})" for code, shape in MODELS.values()))
    )
    outputs = [(plain(script), probe(Prober(), script), plain(script, "anomaly")) for _ in range(rounds)]
    print(
        f"{'forward and backward':22}{'plain':>10}{'probe':>10}{'detect_anomaly':>16}{'probe / anomaly':>17}"
    )
    for index, name in enumerate(MODELS):
        base, traced, anomaly = (
            statistics.median(float(output.split("seconds ")[index + 1].split()[0]) for output in same_way)
            for same_way in zip(*outputs, strict=True)
        )
        print(
            f"{name:22}{base * 1000:7.1f} ms{traced / base:9.2f}x{anomaly / base:15.2f}x"
            f"{traced / anomaly:17.2f}"
        )


def bench_repeat(folder: Path, rounds: int) -> None:
    script, prober = folder / "small.py", Prober(standby=True)
    script.write_text(SMALL_SCRIPT)
    plain_times, probe_times = [], []
    try:
        probe(prober, script)
        for _ in range(rounds):
            plain(script)  # untimed: it gives the standby process time to get ready
            start = time.perf_counter()
            plain(script)
            middle = time.perf_counter()
            probe(prober, script)
            plain_times.append(middle - start)
            probe_times.append(time.perf_counter() - middle)
    finally:
        prober.close()
    base, repeated = statistics.median(plain_times), statistics.median(probe_times)
    print(
        f"\nplain python {base:.2f} s, repeated probe {repeated:.2f} s: {repeated / base:.2f} (target: 0.25)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the probe beside detect_anomaly and plain python.")
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        bench_tracing(Path(folder), rounds)
        bench_repeat(Path(folder), rounds)


if __name__ == "__main__":
    main()
