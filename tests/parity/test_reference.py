"""What a folder, an adapter, a generation config or a sample holds is honoured, or refused by name."""

import copy
import json

import generators
import numpy as np
import owned
import peft
import pytest
import tiny
import torch
import transformers
from projects import APP, WEIGHTS, Project
from safetensors.torch import load_file, save_file
from tokenizers import processors

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.weights.checkpoints import average
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights

TEXT = "w4 w9 w6 w5"


def encoder_project(folder, model, **settings):
    project = Project.tiny(folder, model)
    project.set("models.tiny", {"source": "source"} | settings)
    project.set("graphs.encoder_static.buckets", [16])
    return project


def passes(project, graph="encoder_static", **settings):
    report = project.ship("coreml", graph, "fp32", **settings)
    assert report["verdict"] == "pass", report["reasons"]
    return edgekiln.host.load(APP)


def embedder(folder, pooling, *more, **settings):
    project = encoder_project(folder, tiny.model("bert"), head="pooled")
    kinds = enumerate(("Transformer", "Pooling", *more))
    modules = [{"path": f"{i}_{kind}" * bool(i), "type": f"sentence_transformers.models.{kind}"} for i, kind in kinds]
    project.write("source/modules.json", json.dumps(modules))
    project.write("source/1_Pooling/config.json", json.dumps(pooling))
    project.write("source/sentence_bert_config.json", json.dumps(settings))
    return project


CLS = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}


@pytest.mark.parametrize(("pooling", "more"), [(CLS, ()), ({"pooling_mode": "cls"}, ("Normalize",))])
def test_a_sentence_transformers_folder_gives_its_own_vector(tmp_path, pooling, more):
    host = passes(embedder(tmp_path, pooling, *more))
    expected = tiny.output(tiny.model("bert"), TEXT)[0]
    assert tiny.rel_l2(host.encode(TEXT), expected / (np.linalg.norm(expected) if more else 1)) < 1e-5


@pytest.mark.parametrize(
    ("pooling", "more", "settings", "named"),
    [
        (CLS, ["Dense"], {}, "modules.json: lists Transformer, Pooling, Dense"),
        ({"pooling_mode_max_tokens": True}, [], {}, "1_Pooling/config.json: pools by max"),
        (CLS | {"pooling_mode_mean_tokens": True}, [], {}, "pools by cls, mean"),
        (CLS, [], {"do_lower_case": True}, "sets `do_lower_case`"),
        (CLS, [], {"max_seq_length": 8}, "line 4: has 11 tokens, but the source's `max_seq_length` is 8"),
    ],
)
def test_a_sentence_transformers_step_that_is_not_done_is_refused(tmp_path, pooling, more, settings, named):
    with pytest.raises(KilnError, match=named):
        embedder(tmp_path, pooling, *more, **settings).build()


def test_a_second_text_is_read_or_refused_and_token_types_reach_the_graph(tmp_path):
    model = tiny.model("bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    project = encoder_project(tmp_path, model, head="sequence-classification", evaluation="pairs.jsonl")
    project.write("pairs.jsonl", '{"text": "w1", "id": 4}\n{"text": "w2", "text_pair": "w3"}')
    with pytest.raises(KilnError, match=r"pairs\.jsonl, line 2: has the field 'text_pair'"):
        project.build()

    tokenizer = tiny.tokenizer()
    template = processors.TemplateProcessing("$A [CLS]:1", "$A [CLS]:1 $B:1", special_tokens=[("[CLS]", 0)])
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained("source")
    names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    project.write("source/tokenizer_config.json", json.dumps(project.json("source/tokenizer_config.json") | names))
    project.write("pairs.jsonl", '{"text": "w1"}\n{"text": "w2", "pair": "w3"}')
    host, stock = project.host("apple"), transformers.AutoTokenizer.from_pretrained("source")
    assert "token_type_ids" in host.runner.functions["L16"].inputs
    assert (
        tiny.rel_l2(host.encode("w5", "w6"), model(**stock("w5", "w6", return_tensors="pt")).logits[0].detach()) < 0.01
    )


@torch.no_grad()
def adapt(model, **options):
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, lora_alpha=12, **options))
    torch.manual_seed(0)
    for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
        parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("head", "options"),
    [
        (None, {"trainable_token_indices": [8, 13]}),
        ("masked-lm", {"trainable_token_indices": {"word_embeddings": [8, 13]}}),  # Its head is tied to those rows.
        ("masked-lm", {"modules_to_save": ["word_embeddings"]}),  # And here it is not.
    ],
)
def test_an_adapters_token_rows_equal_pefts(tmp_path, head, options):
    model = tiny.model("bert", transformers.AutoModelForMaskedLM if head else transformers.AutoModel)
    project = encoder_project(tmp_path, model, adapter="adapter", head=head)
    adapted = adapt(model, target_modules=["query"], **options)
    assert tiny.rel_l2(passes(project).encode(TEXT), tiny.output(adapted, TEXT)) < 1e-5


def test_lora_on_torchs_own_attention_equals_pefts(tmp_path):
    attention = "self.attention = nn.MultiheadAttention(16, 2, batch_first=True)"
    body = "return self.attention(frames, frames, frames, key_padding_mask=mask == 0, need_weights=False)[0]"
    project = owned.project(tmp_path, body, modules=attention)
    project.set("models.mine.adapter", "adapter")
    adapted, frames = adapt(project.net, target_modules=["attention"]), owned.frames(7)
    with torch.no_grad():
        expected = adapted(torch.tensor(frames)[None], torch.ones(1, 7))
    assert tiny.rel_l2(passes(project, "net").run(frames)["output"], expected) < 1e-5


def experts():
    sizes = {"num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    return tiny.model("mixtral", transformers.AutoModelForCausalLM, **sizes)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_on_experts_equals_pefts(tmp_path):
    project = generators.causal_project(tmp_path, experts())
    project.set("models.tiny.adapter", "adapter")
    adapted = adapt(
        experts(), target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    project.build(WEIGHTS)
    merged = fill(experts(), Weights(project / WEIGHTS))
    assert tiny.rel_l2(tiny.output(merged, TEXT), tiny.output(adapted, TEXT)) < 1e-5


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("adapter/adapter_config.json", {"alora_invocation_tokens": [5]}, "`alora_invocation_tokens`"),
        ("adapter/adapter_config.json", {"from_a_later_peft": True}, "does not know `from_a_later_peft`"),
        ("source/config.json", {"auto_map": {"AutoModel": "mine.BidirectionalBert"}}, "`auto_map` names mine.Bi"),
        ("source/config.json", {"quantization_config": {"quant_method": "awq"}}, "`quantization_config`"),
        ("source/adapter_config.json", {}, "transformers would attach this adapter"),
    ],
)
def test_a_setting_that_would_be_passed_over_is_refused(tmp_path, file, change, named):
    project = encoder_project(tmp_path, tiny.model("bert"), adapter="adapter")
    adapt(tiny.model("bert"), target_modules=["query"])
    project.write(file, json.dumps((project.json(file) if (project / file).exists() else {}) | change))
    with pytest.raises(KilnError, match=named):
        project.build(WEIGHTS)


def generated(model, text, count, **settings):
    ids = torch.tensor([tiny.tokenizer()(text)["input_ids"]])
    output = model.generate(ids, max_new_tokens=count, do_sample=False, **settings)[0]
    new = output[1 if model.config.is_encoder_decoder else ids.shape[1] :]
    return tiny.tokenizer().decode([token for token in new if token != 2], skip_special_tokens=True)


def test_a_trainers_generation_config_is_honoured_or_refused(tmp_path):
    model = generators.causal_model()
    project, plain = generators.causal_project(tmp_path, model), generated(model, TEXT, 8)
    first = tiny.tokenizer().encode(plain)[1]
    model.generation_config.update(repetition_penalty=1.8, suppress_tokens=[first], num_beams=3, do_sample=True)
    model.save_pretrained("checkpoint-5")
    project.set("models.tiny.checkpoints", "checkpoint-*")
    with pytest.raises(KilnError, match=r"sets `num_beams` to 3.*generation.overrides: \{num_beams: 1\}"):
        project.ship("coreml", "decoder", "fp32")
    project.set("models.tiny.generation.overrides", {"num_beams": 1})
    assert passes(project, "decoder").generate(TEXT, 8) == generated(model, TEXT, 8, num_beams=1) != plain
    assert "do_sample" in project.json("results/parity/app.json")["graphs"]["decoder"]["remarks"][0]


def test_a_forced_first_token_and_a_t5_whose_tables_differ(tmp_path):
    """As in flan-t5, where the config says that they are tied."""
    model = generators.seq2seq_model()
    model.generation_config.update(forced_bos_token_id=30, no_repeat_ngram_size=2)
    project = generators.seq2seq_project(tmp_path, model)
    tensors = load_file("source/model.safetensors")
    head = torch.randn(tensors["shared.weight"].shape, generator=torch.Generator().manual_seed(1))
    save_file(tensors | {"lm_head.weight": head}, "source/model.safetensors", {"format": "pt"})
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained("source")
    host = passes(project, "decoder", graphs={"encoder": "fp32", "decoder": "fp32"})
    assert host.generate(TEXT, 9) == generated(stock, TEXT, 9, use_cache=False)
    assert host.generate(TEXT, 9).startswith("w26")
    assert load_file(WEIGHTS)["lm_head.weight"].equal(head)


DINO = """
import transformers
from edgekiln.tasks.own_model import Input, OwnModel

class Dino(OwnModel):
    inputs = {"pixels": Input("batch", 3, 8, 8)}

    def build(self):
        return transformers.Dinov2Model(transformers.Dinov2Config.from_pretrained(self.source))
"""


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_model_whose_keys_transformers_converts_gets_its_tensors(project, is_fused):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    model = tiny.randomise(transformers.Dinov2Model(transformers.Dinov2Config(**sizes, use_swiglu_ffn=is_fused)))
    model.save_pretrained("dino")
    assert load_file("dino/model.safetensors").keys() != model.state_dict().keys()
    project.write("model.py", DINO)
    project.set("models.tiny", {"task": "model.py:Dino", "source": "dino"})
    project.build(WEIGHTS)
    torch.testing.assert_close(load_file(WEIGHTS), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("checkpoints", [None, "source"])
def test_a_mistake_in_our_reader_fails_because_transformers_loads_the_reference(project, monkeypatch, checkpoints):
    means = average._means
    monkeypatch.setattr(
        average, "_means", lambda *given: (mean[::-1] if mean.ndim == 1 else mean for mean in means(*given))
    )
    project.set("models.tiny.checkpoints", checkpoints)
    assert "diverges is loading" in project.ship("coreml", "encoder_static", "fp32")["reasons"][0]


def test_files_that_transformers_reads_otherwise_pass_once_it_has_saved_them(project, monkeypatch):
    """The planted reader mistakes only a model that is saved in shards."""
    tiny.model().save_pretrained("sharded", max_shard_size="20KB")
    tiny.tokenizer().save_pretrained("sharded")
    means = average._means

    def mistaken(*given):
        is_hit = "sharded" in (project / "config.yaml").read_text()
        return (mean[::-1] if is_hit and mean.ndim == 1 else mean for mean in means(*given))

    monkeypatch.setattr(average, "_means", mistaken)
    project.set("models.tiny.source", "sharded")
    assert "Load the model with it, save_pretrained" in project.ship("onnx", "encoder_static", "fp32")["reasons"][0]
    tiny.save_source("again", transformers.AutoModel.from_pretrained("sharded"))
    project.set("models.tiny.source", "again")
    assert project.ship("onnx", "encoder_static", "fp32")["verdict"] == "pass"


def test_a_model_that_takes_audio_is_told_so(project):
    transformers.WhisperConfig().save_pretrained("source")
    project.set("models.tiny.task", "seq2seq")
    with pytest.raises(KilnError, match="whisper is an encoder-decoder whose input is audio"):
        project.build(WEIGHTS)
