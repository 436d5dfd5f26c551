"""A code predictor's release and its C++ runner, built with AddressSanitizer. Every socket is the test's own."""

import shutil
import socket
import stat
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import generators
import numpy as np
import pytest
from projects import APP, ROOT

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.served import environment
from edgekiln.targets.executorch.compile_runner import compile_runner

FRAMES = np.random.default_rng(5).normal(size=(8, 2, 40)).astype(np.float32)
REPLY = struct.Struct("=3if")


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictor")
    project, oracle = generators.predictor_project(folder)
    with chdir(folder):
        report = project.ship("executorch", "decoder", "fp32")
    compile_runner(
        ROOT / "runner",
        folder / "checked",
        "-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -O0",
    )
    return folder, oracle, report


@pytest.fixture
def place():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket's path.
        yield Path(folder, "s")


def start(binary, release, place, **variables):
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [binary, release, place], stdout=pipe, stderr=pipe, text=True, env=environment() | variables
    )


@contextmanager
def serving(binary, release, place, **variables):
    """The server must end cleanly: the sanitizers would make its status non-zero."""
    with start(binary, release, place, **variables) as server:
        try:
            assert server.stdout.readline() == "READY\n", server.stderr.read()
            yield server
        finally:
            server.terminate()
        assert server.wait(30) == 0, server.stderr.read()
    assert not place.exists()


def refused(binary, release, place):
    with start(binary, release, place) as server:
        try:
            output, errors = server.communicate(timeout=30)
        finally:
            server.kill()
    assert (server.returncode, output, "Sanitizer" in errors) == (1, "", False), errors
    return errors


def connect(place):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(30)
    client.connect(str(place))
    return client


def ask(client, frame):
    client.sendall(frame.tobytes())
    return list(REPLY.unpack(client.recv(REPLY.size))[:3])


def test_the_release(predictor, place):
    """One test, so that one worker alone builds and compiles."""
    for check in (
        _parity_ran_through_the_binary,
        _no_allocation,
        _bad_clients,
        _bad_files,
        _ends_with_its_standard_input,
        _other_things_at_the_sockets_path,
        _socket_mode,
    ):
        check(*predictor, place)


def _socket_mode(folder, oracle, report, place):
    place, binary = place.with_name("shared"), folder / "checked"
    command = [binary, "--until-stdin-ends", "--socket-mode", "0666", folder / APP, place]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as server:
        assert server.stdout.readline() == b"READY\n"
        assert stat.S_IMODE(place.stat().st_mode) == 0o666
    command[3] = "rw"
    assert subprocess.run(command, capture_output=True, env=environment()).returncode == 2


def _parity_ran_through_the_binary(folder, oracle, report, place):
    assert (report["verdict"], report["metrics"]["text_agreement"]) == ("pass", 1)
    assert report["executed_by"].startswith("edgekiln-runner")
    host = edgekiln.host.load(folder / APP)
    assert [host.predict(*frame).tolist() for frame in FRAMES] == list(map(oracle, FRAMES))
    assert list(host.runner.functions["L1"].inputs) == ["x", "mask", "keys", "values", "cos", "sin"]
    with pytest.raises(KilnError, match="two vectors of 40 finite numbers"):
        host.predict(np.zeros(32), np.zeros(32))


def _no_allocation(folder, oracle, report, place):
    """In the whole process, so in ExecuTorch and XNNPACK too."""
    if sys.platform != "linux":  # The counter needs glibc.
        return
    counter = folder / "counter.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", counter, Path(__file__).with_name("count_allocations.c")], check=True
    )
    counts, binary = [], folder / "results/runner/edgekiln-runner"
    for frames in (FRAMES[:1], FRAMES):
        with (
            serving(binary, folder / APP, place, LD_PRELOAD=str(counter), COUNT_FILE=f"{counter}.txt"),
            connect(place) as client,
        ):
            assert [ask(client, frame) for frame in frames] == list(map(oracle, frames))
        counts.append(int(Path(f"{counter}.txt").read_text()))
    assert counts[0] == counts[1] > 0


def _bad_clients(folder, oracle, report, place):
    with serving(folder / "checked", folder / APP, place), ExitStack() as clients:
        assert stat.S_IMODE(place.stat().st_mode) == 0o600
        for _ in range(40):  # Idle, and more of them than it has places for.
            clients.enter_context(connect(place)).sendall(b"abc")
        for sent in (b"", FRAMES[0].tobytes()[:-1], FRAMES[:3].tobytes()):
            with connect(place) as vanishing:
                vanishing.sendall(sent)
        deaf = clients.enter_context(connect(place))
        deaf.sendall(FRAMES[0].tobytes() * 400)
        for poison in (np.nan, 3e38):
            with connect(place) as client:
                client.sendall(np.full((2, 40), poison, np.float32).tobytes())
                assert client.recv(99) == b""
        with connect(place) as client:
            assert [ask(client, frame) for frame in FRAMES] == list(map(oracle, FRAMES))


def _bad_files(folder, oracle, report, place):
    def cut(path):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    def changed(change):
        return lambda path: np.save(path, change(np.load(path)))

    cases = [
        ("decoder_fp32.pte", cut, "ExecuTorch program"),
        ("decoder_fp32.pte", lambda path: path.write_text("version https://git-lfs"), "ExecuTorch program"),
        ("host/decoder/heads.npy", cut, "wrong size"),
        ("host/decoder/heads.npy", Path.unlink, "No such file"),
        ("host/decoder/heads.npy", changed(lambda a: a[:, :, :-1]), "but the program needs [3, 20, 32]"),
        ("host/decoder/embeddings.npy", changed(lambda a: a.astype(np.float16)), "not a float32 array"),
        ("host/decoder/embeddings.npy", changed(lambda a: a[:2]), "but the program needs [3, 20, 40]"),
        ("host/decoder/cos.npy", changed(np.asfortranarray), "not a float32 array"),
        ("host/decoder/cos.npy", changed(lambda a: a * np.nan), "NaN"),
        ("host/decoder/sin.npy", lambda path: path.write_bytes(b""), "is empty"),
        ("host/decoder/sin.npy", lambda path: path.write_bytes(b"\x93NUMPY\x01\x00\xff\xff"), "not a float32 array"),
    ]
    for index, (name, damage, message) in enumerate(cases):
        release = shutil.copytree(folder / APP, Path(f"damaged{index}"))
        damage(release / name)
        errors = refused(folder / "checked", release, place)
        assert f"{name}: " in errors
        assert message in errors
        assert not place.exists()


def _other_things_at_the_sockets_path(folder, oracle, report, place):
    binary, release = folder / "checked", folder / APP
    place.write_text("mine")
    assert "is not a socket" in refused(binary, release, place)
    assert place.read_text() == "mine"
    place.unlink()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(place))
    with serving(binary, release, place):
        assert "is in use" in refused(binary, release, place)
        with connect(place) as client:
            assert ask(client, FRAMES[0]) == oracle(FRAMES[0])


def _ends_with_its_standard_input(folder, oracle, report, place):
    """More is written than a pipe holds, so the input must be polled for reading, which macOS needs."""
    place.unlink(missing_ok=True)
    command = [folder / "checked", "--until-stdin-ends", folder / APP, place]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as server:
        try:
            assert server.stdout.readline() == b"READY\n"
            server.communicate(bytes(200_000), timeout=30)
        finally:
            server.kill()
    assert server.returncode == 0
