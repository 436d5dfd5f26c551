"""Compiles and runs Kotlin programs outside the checkout, against the Kotlin library and others from Maven."""

import os
import re
import shutil
import subprocess
import zipfile
from functools import cache
from pathlib import Path

import pytest

from edgekiln.release.clients import kotlin

# In CI a missing tool fails these tests.
needed = pytest.mark.skipif(
    not (os.getenv("CI") or (shutil.which("java") and shutil.which("mvn"))), reason="needs Java and Maven"
)
_FETCHED = Path(__file__).resolve().parents[1] / ".maven_cache"
_KOTLIN = re.search(r"<kotlin.version>(.*)<", (kotlin.SOURCES / "pom.xml").read_text())[1]
_POM = """<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId><artifactId>test</artifactId>
<version>1</version><dependencies><dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>
<type>{}</type></dependency></dependencies></project>"""


@cache
def fetched(coordinates, kind="jar"):
    """Gives the class path of an artifact with its dependencies, or None if the repository does not serve it."""
    folder = _FETCHED / coordinates.replace(":", "_")
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "pom.xml").write_text(_POM.format(*coordinates.split(":"), kind))
        copy = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
        if subprocess.run(["mvn", "-B", "-q", copy, "-DoutputDirectory=."], cwd=folder, capture_output=True).returncode:
            return None
        for archive in folder.glob("*.aar"):
            archive.with_suffix(".jar").write_bytes(zipfile.ZipFile(archive).read("classes.jar"))
        (folder / "done").touch()
    return os.pathsep.join(map(str, sorted(folder.glob("*.jar"))))


def library():
    return os.pathsep.join(map(str, sorted(Path(kotlin.class_path()).parent.glob("*.jar"))))


def code_in(markdown, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", markdown)


def compile_kotlin(sources, *more):
    """`sources` has each file's text by its name, and `more` is class paths. It gives the program's class path."""
    folder = Path("kotlin").absolute()
    folder.mkdir(exist_ok=True)
    for name, text in sources.items():
        (folder / name).write_text(text)
    paths = os.pathsep.join([*more, library(), fetched("com.google.android:android:4.1.1.4")])
    compiler = ["-XX:TieredStopAtLevel=1", "-cp", fetched(f"org.jetbrains.kotlin:kotlin-compiler:{_KOTLIN}")]
    options = ["-no-stdlib", "-no-reflect", "-nowarn", "-cp", paths, "-d", folder / "classes"]
    run_java(*compiler, "org.jetbrains.kotlin.cli.jvm.K2JVMCompiler", *options, *(folder / name for name in sources))
    return os.pathsep.join([str(folder / "classes"), paths])


def run(class_path, *arguments):
    return run_java("-Dfile.encoding=UTF-8", "-cp", class_path, *arguments)


def run_java(*arguments):
    done = subprocess.run(["java", *map(str, arguments)], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    return done.stdout


def assert_alike(ours, theirs, tolerance=2e-4):
    """Compares two values from JSON, whose numbers may be rounded otherwise."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        for mine, other in zip(ours, theirs, strict=True):
            assert_alike(mine, other, tolerance)
    else:
        assert ours == (pytest.approx(theirs, abs=tolerance) if isinstance(theirs, float) else theirs)
