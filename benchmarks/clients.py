"""Times one call of ONNX releases from the Kotlin library and from the Python host, in turns, on one thread.

Give it the releases' folders, and for an image model a picture: clients.py RELEASE... [--picture FILE]
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import edgekiln.host
from edgekiln.release.clients import kotlin
from edgekiln.tasks.own_inputs import PHRASES

_TEXT, _ROUNDS, _CALLS = " ".join(PHRASES), 9, 10
# It makes so many calls for each line that it reads, and prints their seconds.
_PROGRAM = """
import edgekiln.Release;
import java.lang.invoke.*;

public class Timing {
    public static void main(String[] given) throws Throwable {
        // To choose among the overloads of `open`, javac would need Android's classes.
        var type = MethodType.methodType(Release.class, java.io.File.class, String.class, int.class);
        var open = MethodHandles.lookup().findStatic(Release.class, "open", type);
        var release = (Release) open.invoke(new java.io.File(given[0]), null, 1);
        Runnable call = switch (given[1]) {
            case "classify" -> () -> release.classify(new java.io.File(given[2]));
            case "score" -> () -> release.score(given[2], java.util.List.of(given[2]));
            case "labels" -> () -> release.labels(given[2]);
            case "entities" -> () -> release.entities(given[2]);
            default -> () -> release.encode(given[2]);
        };
        for (var lines = new java.util.Scanner(System.in); lines.hasNextInt();) {
            long count = lines.nextInt(), started = System.nanoTime();
            for (int each = 0; each < count; each++) call.run();
            System.out.println((System.nanoTime() - started) / 1e9);
        }
    }
}
"""


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return time.perf_counter() - started


def row(folder: Path, picture: Path | None, program: Path) -> str:
    host = edgekiln.host.load(folder)
    method = host.client_calls(next(folder.glob("host/*")))["kotlin"].partition("(")[0]
    given = str(picture) if method == "classify" else _TEXT
    arguments = (given, [given]) if method == "score" else (given,)
    command = ["java", "-cp", kotlin.class_path(), str(program), str(folder), method, given]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as java:

        def in_kotlin(count: int) -> float:
            print(count, file=java.stdin, flush=True)
            return float(java.stdout.readline())

        in_kotlin(5 * _CALLS)  # Until the JVM has compiled it.
        pairs = [(seconds_of(lambda: getattr(host, method)(*arguments)), in_kotlin(_CALLS)) for _ in range(_ROUNDS)]
    python, ours = (1000 * statistics.median(side) / _CALLS for side in zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles(b / a for a, b in pairs)
    return f"| {folder} | `{method}` | {python:.1f} | {ours:.1f} | {middle:.2f} ({low:.2f} to {high:.2f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="+", type=Path)
    parser.add_argument("--picture", type=Path)
    given = parser.parse_args()
    print("| Release | Call | Python, ms | Kotlin, ms | Kotlin over Python, with quartiles |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "Timing.java").write_text(_PROGRAM)
        for folder in given.releases:
            print(row(folder, given.picture, Path(scratch, "Timing.java")), flush=True)


if __name__ == "__main__":
    main()
