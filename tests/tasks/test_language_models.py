"""Chat models in int4 and in the runtimes that apps use, against transformers and the runtimes themselves."""

import copy
import json
import os
import re
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import coremltools
import language_models as lm
import numpy as np
import onnxruntime_genai as genai
import peft
import pytest
import tiny
import torch
import yaml
from projects import APP, Project, contents

import edgekiln.host
from edgekiln.commands.main import main
from edgekiln.errors import KilnError
from edgekiln.host.generation.decoding import KeptCache
from edgekiln.host.text.chat import ChatTemplate
from edgekiln.release.verify import verify
from edgekiln.store.job import Job
from edgekiln.targets.executorch.build import segments
from edgekiln.targets.onnx.build import coded

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Wo ist 東京?"}]
TEXT = "A text that no build has seen, in two chunks."
BUDGET_MB = 0.054
GATES = lm.GATES


def kl(ours, theirs):
    ours, theirs = (torch.as_tensor(each).log_softmax(1) for each in (ours, theirs))
    return float((theirs.exp() * (theirs - ours)).sum(1).mean())


@pytest.fixture(scope="module")
def model():
    return lm.model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def built_once(tmp_path_factory, model):
    project = lm.project(tmp_path_factory.mktemp("chat") / "project", model)
    project.set("graphs.decoder.quantization.budget_mb", BUDGET_MB)
    assert project.ship("onnx", "decoder", "int4", runtime="genai", gates=GATES)["verdict"] == "pass"
    return project


@pytest.fixture
def chat(built_once, tmp_path):
    return built_once.copy(tmp_path)


def test_genai_loads_the_release_and_writes_what_the_host_writes(chat):
    loaded = genai.Model(APP)
    tokenizer, generator = genai.Tokenizer(loaded), genai.Generator(loaded, genai.GeneratorParams(loaded))
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(MESSAGES)))
    assert prompt.tolist() == lm.tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    generator.append_tokens(prompt)
    for _ in range(8):
        generator.generate_next_token()
    written = lm.tokenizer().decode(generator.get_sequence(0)[len(prompt) :], skip_special_tokens=True)
    assert edgekiln.host.load(APP).generate(MESSAGES, 8) == written
    assert len(list(verify(Path(APP)))) == 3


def test_the_reported_kl_is_that_of_the_samples(chat, model):
    chat.set("models.tiny.generation.chat", False)
    report = chat.ship("onnx", "decoder", "int4", runtime="genai", gates=GATES | {"kl_mean": 1e-4})
    ours = np.concatenate([edgekiln.host.load(APP).logits(text) for text in lm.EVALUATION])
    assert ours.dtype == np.float32 and report["verdict"] == "fail" and "budget_mb" in report["reasons"][0]
    report = chat.ship("onnx", "decoder", "int4", runtime="genai", gates=GATES)
    ours = np.concatenate([edgekiln.host.load(APP).logits(text) for text in lm.EVALUATION])
    theirs = torch.cat([model(torch.tensor([lm.tokenizer().encode(text)])).logits[0] for text in lm.EVALUATION])
    assert report["metrics"]["kl_mean"] == pytest.approx(kl(ours, theirs.detach()), rel=0.01)


@pytest.mark.parametrize(("target", "runtime"), [("onnx", None), ("coreml", None), ("executorch", "llm-runner")])
def test_every_target_links_one_set_of_codes_and_holds_a_tied_table_once(chat, target, runtime):
    expected, before = edgekiln.host.load(APP).logits(TEXT), len(chat.jobs())
    report = chat.ship(target, "decoder", "int4", runtime=runtime, gates=GATES)
    assert report["verdict"] == "pass" and report["graphs"]["decoder"]["treatments"].keys() >= {"int4_32", "int8_row"}
    assert not any("results/int4" in job["output"] for job in chat.jobs()[before:])
    assert kl(edgekiln.host.load(APP).logits(TEXT), expected) < report["metrics"]["kl_mean"] / 10
    assert (chat / "results/int4/decoder.safetensors").stat().st_size < BUDGET_MB * 1e6
    assert not list(Path(APP).rglob("embeddings.npy"))
    if target == "coreml":
        spec = coremltools.utils.load_spec(f"{APP}/decoder_int4.mlpackage")
        assert "INT4" in str(spec)
        assert next(Path(APP).rglob("weight.bin")).stat().st_size < BUDGET_MB * 1e6 + 5000  # Each blob has a header.
    if target == "executorch":
        content = Path(APP, "model.pte").read_bytes()
        shared = {start for start, _ in segments.constants(content)} & {
            s for s, _ in segments.named_data(content).values()
        }
        assert len(shared) >= 2


@pytest.mark.parametrize("fault", ["layer", "position", "template", "runtime's template"])
def test_a_planted_fault_fails(chat, monkeypatch, fault):
    matmul, render = coded.matmul, ChatTemplate.render

    def with_one_layer_weakened(new, x, name, *rest):
        output = matmul(new, x, name, *rest)
        return new.op("Mul", output, new.number(0.7)) if "down_proj" in name else output

    def from_the_slot_before(cache):
        return {"input_pos": np.array([cache.length - (cache.length >= 90)])}

    def with_another_template(job, build=Job.build):
        opened = build(job)
        for file in job.output.parent.parent.rglob("chat_template.jinja") if job.step == "genai_files" else ():
            file.write_text(lm.TEMPLATE.replace("assistant", "Assistant"))
        return opened

    if fault == "layer":
        monkeypatch.setattr(coded, "matmul", with_one_layer_weakened)
    elif fault == "position":
        monkeypatch.setattr(KeptCache, "inputs", from_the_slot_before)
    elif fault == "template":
        monkeypatch.setattr(ChatTemplate, "render", lambda self, messages: render(self, messages[-1:]))
    else:
        monkeypatch.setattr(Job, "build", with_another_template)
    rule = {"layer": "genai_link", "runtime's template": "genai_files"}.get(fault, "measure")
    with pytest.raises(KilnError, match="the gate failed"):
        chat.build(APP, rule)
    assert ("chat template" if "template" in fault else "runtime_kl_ratio") in str(
        chat.json("results/parity/app.json")["reasons"]
    )


def test_a_stream_is_the_text_in_whole_characters_and_a_seed_repeats_it(chat, capsys):
    host = edgekiln.host.load(APP)
    drawn = [host.generate("Hi", 12, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert main(["run", "app", "Hi", "--max-new-tokens", "12", "--temperature", "1.5", "--seed", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == drawn[0]
    tokens = iter(ids := lm.tokenizer().encode("é 東京!"))
    host.rules = type(host.rules)(choose=lambda scores: next(tokens))
    assert list(host.stream("Hi", len(ids))) == list("é 東京!")


@pytest.mark.parametrize(
    ("kind", "target", "runtime"),
    [
        ("qwen3", "onnx", "genai"),
        ("gpt2", "onnx", "genai"),
        ("gemma3_text", "executorch", "llm-runner"),
    ],
)
def test_a_runtime_in_fp32_continues_as_transformers_does(tmp_path, kind, target, runtime):
    model = lm.model(kind, **{} if kind == "gemma3_text" else {"num_hidden_layers": 1})
    report = lm.project(tmp_path, model).ship(target, "decoder", "fp32", runtime=runtime)
    assert report["verdict"] == "pass" and report["metrics"]["kl_mean"] < 1e-9
    assert edgekiln.host.load(APP).generate(MESSAGES, 8) == lm.generated(model, MESSAGES, 8)


def test_init_takes_an_adapter_of_a_chat_model_to_int4(tmp_path):
    lm.project(tmp_path / "base", base := lm.model(num_hidden_layers=1))
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    for name, module in tuned.named_modules():
        if name.endswith("lora_B"):
            tiny.randomise(module)
    tuned.peft_config["default"].base_model_name_or_path = str(tmp_path / "base/source")
    tuned.save_pretrained(tmp_path / "source")
    project = Project.for_model(tmp_path, "--target", "onnx", "--samples", tmp_path / "base/data/evaluation.txt")
    release = yaml.safe_load((project / "config.yaml").read_text())["releases"]["android"]
    assert release == {"target": "onnx", "runtime": "genai", "graphs": {"decoder": "int4"}}
    project.set("graphs.decoder.quantization.tokens", 512)
    project.set("releases.android.gates", GATES)
    ours, ids = project.host("android").logits(TEXT), torch.tensor([lm.tokenizer().encode(TEXT)])
    with torch.no_grad():
        adapted = kl(ours, tuned.eval()(ids).logits[0])
        with tuned.disable_adapter():
            assert adapted < kl(ours, tuned(ids).logits[0]) / 5


def test_what_cannot_be_built_is_refused_before_the_work(chat):
    chat.set("graphs.decoder.quantization.budget_mb", 0.01)
    said = chat.snakemake(APP, "--resources", "mem_mb=1000", fails=True).stdout
    assert re.search(r"takes about 1\.5 GB of memory.*may use 1\.0 GB", said)
    with pytest.raises(KilnError, match=r"`budget_mb` is 0\.01, but this model takes 0\.0"):
        chat.build(APP)
    with pytest.raises(KilnError, match="coreml has no runtime 'genai'"):
        chat.ship("coreml", "decoder", "int4", runtime="genai")


def retrain(project, model, noise):
    trained, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in trained.parameters():
        weight.data *= 1 + noise * torch.randn(weight.shape, generator=generator)
    trained.save_pretrained(project / "source")


@pytest.mark.parametrize(
    "program",
    ["executorch/decoder_int4.pte", "llm-runner/decoder_int4/model.pte"],
)
def test_a_new_checkpoint_keeps_the_allocation_and_is_linked_to_the_bytes_of_lowering_it(chat, model, program):
    program, decisions = f"results/{program}", "results/int4/decoder.json"
    chat.build(program)
    before, earlier = contents(program), chat.json(decisions)
    chat.write("allocation.json", json.dumps(earlier))
    chat.set("graphs.decoder.quantization.start_from", "allocation.json")
    retrain(chat, model, 0.001)
    assert not any("lowered" in name for name in chat.build(program))
    assert "lowering with the weights" not in chat.said
    assert chat.json(decisions) == earlier | {"method": "reused"}
    linked = contents(program)
    chat.set("graphs.decoder.executorch.route", "plain")
    assert chat.build(program) == {program}
    assert before != linked == contents(program)


@pytest.mark.parametrize("treatment", ["int4_32", "int8_row"])
def test_an_allocation_that_is_coarser_or_larger_than_a_fresh_one_is_not_kept(chat, treatment):
    fresh = chat.json(decisions := "results/int4/decoder.json")
    layers = {name: layer | {"treatment": treatment} for name, layer in fresh["layers"].items()}
    chat.write("allocation.json", json.dumps(fresh | {"layers": layers}))
    chat.set("graphs.decoder.quantization.start_from", "allocation.json")
    assert chat.build(decisions) == {decisions}
    assert chat.json(decisions) == fresh
    chat.write("allocation.json", json.dumps(fresh | {"layers": dict(list(layers.items())[1:])}))
    with pytest.raises(KilnError, match=r"allocation\.json: its layers and this graph's differ"):
        chat.build(decisions)
