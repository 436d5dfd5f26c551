"""SmolLM2-135M-Instruct at four bits: size, KL divergence and speed, beside the other tools.

Usage: int4.py LLAMA_CPP_BIN [PROJECT]. A project that is given is built in place, and keeps the rivals' files.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import int4_rivals as rivals
import numpy as np
import onnxruntime_genai as genai
import torch
import transformers
import yaml
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  It registers the kernels.
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401  Likewise.
from harness import build, spread, timed

import edgekiln.host
from edgekiln.weights.source import snapshot

PROMPT, NEW, ROUNDS, THREADS = 120, 64, 11, 2
RELEASES = {
    "smaller": "80 MB, genai",
    "android": "90 MB, genai",
    "larger": "104 MB, genai",
    "edge": "90 MB, llm-runner",
}
Scorer = Callable[[str], np.ndarray]
Timer = Callable[[], tuple[float, float]]  # Tokens a second, for the prompt and for decoding.


def prepare(project: Path) -> Path:
    """Gives the model's folder."""
    if not (project / "config.yaml").exists():
        timed([str(Path(sys.executable).with_name("edgekiln")), "init", ".", "--example", "chat"], project)
    config = yaml.safe_load((project / "config.yaml").read_text())
    for name, budget in (("smaller", 80), ("larger", 104)):
        config["graphs"][name] = config["graphs"]["decoder"] | {"quantization": {"budget_mb": budget}}
        config["releases"][name] = config["releases"]["android"] | {"graphs": {name: "int4"}}
    (project / "config.yaml").write_text(yaml.safe_dump(config))
    for release in RELEASES:
        build(f"results/release/{release}", project)
    return snapshot(config["models"]["smol"]["source"], config["models"]["smol"]["revision"], weights=True)


def genai_tools(folder: Path, encode: Callable[[str], list[int]], prompt: list[int]) -> tuple[Scorer, Timer]:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=512, min_length=PROMPT + NEW + 2)

    def score(text: str) -> np.ndarray:
        generator = genai.Generator(model, params)
        generator.append_tokens(encode(text))
        return np.array(generator.get_output("logits")[0])

    def timer() -> tuple[float, float]:
        generator, started = genai.Generator(model, params), time.perf_counter()
        generator.append_tokens(prompt)
        generator.generate_next_token()
        read = time.perf_counter()
        for _ in range(NEW):
            generator.generate_next_token()
        return PROMPT / (read - started), NEW / (time.perf_counter() - read)

    return score, timer


def runner_timer(program: Path, tokenizer: Path, text: str) -> Timer:
    runner = TextLLMRunner(str(program), str(tokenizer))

    def timer() -> tuple[float, float]:
        times = [time.perf_counter()]
        runner.reset()
        config = GenerationConfig(echo=False, max_new_tokens=NEW + 1, temperature=0)
        runner.generate(text, config, lambda _: times.append(time.perf_counter()))
        return PROMPT / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])

    return timer


def program_scorer(program: Path, encode: Callable[[str], list[int]]) -> Scorer:
    module = portable_lib._load_for_executorch(str(program))

    def score(text: str) -> np.ndarray:
        steps = ((torch.tensor([[token]]), torch.tensor([place])) for place, token in enumerate(encode(text)))
        return np.stack([module.forward(step)[0].flatten().numpy() for step in steps])

    return score


def llama_timer(tools: Path, path: Path) -> Timer:
    def timer() -> tuple[float, float]:
        options = ["-m", path, "-t", THREADS, "-r", 1, "-o", "json"]
        runs = (["-p", PROMPT, "-n", 0], ["-p", 0, "-n", NEW, "-d", PROMPT])
        reading, decoding = (
            json.loads(rivals.run(tools / "llama-bench", *options, *each))[0]["avg_ts"] for each in runs
        )
        return reading, decoding

    return timer


@torch.no_grad()
def report(project: Path, source: Path, tools: Path) -> None:
    (scratch := project / "rivals").mkdir(exist_ok=True)
    portable_lib._unsafe_reset_threadpool(THREADS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    texts = (project / "data/evaluation.txt").read_text().splitlines()
    prompt = tokenizer.encode(texts[0])[:PROMPT]
    prompt_text, rows, timers = tokenizer.decode(prompt), {}, dict[str, Timer]()

    def in_torch(text: str) -> np.ndarray:
        return model(torch.tensor([tokenizer.encode(text)])).logits[0].numpy()

    exact = torch.cat([torch.from_numpy(in_torch(text)).log_softmax(1) for text in texts])

    def add(name: str, megabytes: float, score: Scorer, timer: Timer) -> None:
        ours = torch.cat([torch.from_numpy(score(text)).log_softmax(1) for text in texts])
        kl, agreement = (exact.exp() * (exact - ours)).sum(1).mean(), (exact.argmax(1) == ours.argmax(1)).float().mean()
        rows[name], timers[name] = f"{megabytes:.1f} | {kl:.4f} | {agreement:.3f}", timer

    for release, name in RELEASES.items():
        folder = project / "results/release" / release
        size = sum(path.stat().st_size for path in (*folder.glob("model.*"), *folder.glob("host/*/*.npy"))) / 1e6
        if release == "edge":
            timer = runner_timer(folder / "model.pte", folder / "tokenizer.json", prompt_text)
        else:
            _, timer = genai_tools(folder, tokenizer.encode, prompt)
        add(f"edgekiln, {name}", size, edgekiln.host.load(folder).logits, timer)
    builder = rivals.genai_builder(source, scratch)
    size = sum(path.stat().st_size for path in builder.glob("model.*")) / 1e6
    add("genai's model builder", size, *genai_tools(builder, tokenizer.encode, prompt))
    program = rivals.executorch_export(source, scratch)
    timer = runner_timer(program, source / "tokenizer.json", prompt_text)
    add("ExecuTorch's export", program.stat().st_size / 1e6, program_scorer(program, tokenizer.encode), timer)
    for kind, path in rivals.llama_cpp(source, project / "data/calibration.txt", tools, scratch).items():
        state, size = rivals.dequantized(source, path)
        model.load_state_dict(state, strict=False)
        add(f"llama.cpp {kind}", size, in_torch, llama_timer(tools, path))

    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS + 1)][1:]
    print(
        f"\n{len(exact)} tokens\n| | MB | KL | Top-1 | Speed over | Prompt | Decoding |\n|---|---|---|---|---|---|---|"
    )
    for name, row in rows.items():
        speeds, peer = [], "ExecuTorch's export" if "llm-runner" in name else "genai's model builder"
        for phase in (0, 1):
            speeds.append(spread([each[name][phase] / each[peer][phase] for each in rounds]))
        print(f"| {name} | {row} | {peer} | {' | '.join(speeds)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        place = Path(sys.argv[2] if sys.argv[2:] else temporary).resolve()
        report(place, prepare(place), Path(sys.argv[1]).resolve())
