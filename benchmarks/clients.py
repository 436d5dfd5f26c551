"""Times one call of five ONNX releases from the Kotlin library and from the Python host, in turns, on one thread.

Java's onnxruntime is older than Python's, so the host is timed with both. Arguments name other releases' folders.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import samples
from harness import ROOT, build, init, spread

import edgekiln.host
from edgekiln.release.clients import kotlin
from edgekiln.tasks.own_inputs import PHRASES

# With what `init` is given. MiniLM is left to it, and gets int8.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": [],
    "cross-encoder/ms-marco-MiniLM-L6-v2": ["--no-int8"],
    "dslim/bert-base-NER": ["--no-int8"],
    "FacebookAI/xlm-roberta-base": ["--no-int8"],
    "microsoft/resnet-50": ["--no-int8", "--samples", "photographs"],
}
_TEXT, _ROUNDS, _CALLS = " ".join(PHRASES), 15, 10
_WARM_UP_SECONDS = 10  # The JVM compiles the library meanwhile.
# Each program makes as many calls as a line of its input says, and prints their seconds.
_HOST = """
import sys, time, edgekiln.host
folder, method, given = sys.argv[1:]
call, arguments = getattr(edgekiln.host.load(folder), method), (given, [given]) if method == "score" else (given,)
for line in sys.stdin:
    started = time.perf_counter()
    for _ in range(int(line)):
        call(*arguments)
    print(time.perf_counter() - started, flush=True)
"""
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


def milliseconds(program: subprocess.Popen[str]) -> float:
    print(_CALLS, file=program.stdin, flush=True)
    return 1000 * float(program.stdout.readline()) / _CALLS


def row(name: str, folder: Path, scratch: Path) -> str:
    method = edgekiln.host.load(folder).client_calls(next(folder.glob("host/*")))["kotlin"].partition("(")[0]
    given = [folder, method, scratch / "photographs/chelsea_0.jpg" if method == "classify" else _TEXT]
    commands = [
        (["java", "-cp", kotlin.class_path(), scratch / "Timing.java"], {}),
        ([sys.executable, "-c", _HOST], {"PYTHONPATH": str(scratch / "older")}),
        ([sys.executable, "-c", _HOST], {}),
    ]
    pipes, one_thread = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, os.environ | {"OMP_NUM_THREADS": "1"}
    with ExitStack() as running:
        programs = [
            running.enter_context(subprocess.Popen([*command, *given], text=True, env=one_thread | variables, **pipes))
            for command, variables in commands
        ]
        warmed = 0.0
        while warmed < _WARM_UP_SECONDS:
            warmed += milliseconds(programs[0]) * _CALLS / 1000
        rounds = [list(map(milliseconds, programs)) for _ in range(_ROUNDS + 1)][1:]
    ratios = (spread([each[0] / each[place] for each in rounds]) for place in (1, 2))
    return f"| {name} | `{method}` | {statistics.median(each[0] for each in rounds):.3g} | {' | '.join(ratios)} |"


def releases(scratch: Path) -> Iterator[tuple[str, Path]]:
    for model, options in MODELS.items():
        init(project := scratch / Path(model).name, "--model", model, "--target", "onnx", *options)
        build("results/release/android", project)
        yield project.name, project / "results/release/android"


def main() -> None:
    version = re.search(r">onnxruntime</artifactId>\s*<version>(.*)<", (ROOT / "clients/kotlin/pom.xml").read_text())[1]
    print(f"| Release | Call | Kotlin, ms | Over Python with onnxruntime {version} | Over Python as installed |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        samples.images((scratch := Path(folder)) / "photographs")
        (scratch / "Timing.java").write_text(_PROGRAM)
        older = ["--quiet", "--no-deps", "--target", scratch / "older", f"onnxruntime=={version}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *older], check=True)
        for name, release in [(given, Path(given)) for given in sys.argv[1:]] or releases(scratch):
            print(row(name, release, scratch), flush=True)


if __name__ == "__main__":
    main()
