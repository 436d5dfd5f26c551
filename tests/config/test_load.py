import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from projects import ROOT

from edgekiln.config.load import json_schema, load_config
from edgekiln.errors import KilnError

CLEAN = """models:
  m: {source: org/name, calibration: my données/c.txt}
graphs:
  g: {model: m, buckets: [32, 64, 128]}
releases:
  apple: {target: coreml, graphs: {g: fp16}, gates: {rel_l2_max: 0.0001}}
"""


def load(content, **overrides):
    Path("config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(overrides=overrides)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.rstrip(),
        CLEAN.replace("[32, 64, 128]", "[128, 32, 64, 32]"),
        CLEAN.replace("[32, 64, 128]", "32,64,128"),
        CLEAN.replace("[32, 64, 128]", "'32; 64; 128'"),
        CLEAN.replace("{model: m, buckets: [32, 64, 128]}", "\n    model: m\n    buckets: 32,64,128"),
        CLEAN.replace("0.0001", "1e-4"),
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(saved):
    assert load(saved) == load(CLEAN)
    assert load(saved).graphs["g"].buckets == [32, 64, 128]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("buckets", "bukets", "graphs.g: unknown key 'bukets'. Did you mean 'buckets'"),
        ("releases", "release", "Did you mean 'releases'"),
        ("rel_l2_max", "rel_l2_mx", "Did you mean 'rel_l2_max'"),
        ("model: m", "model: mm", "unknown model 'mm'. Did you mean 'm'"),
        ("model: m", "model: m, part: encodr", "Did you mean 'encoder'"),
        ("model: m", "model: m, embedding: hots", "Did you mean 'host'"),
        ("model: m", "model: m, coreml: {minimum_os: iOS16}", "iOS16 cannot load .* Use iOS18"),
        ("g: fp16", "g: fp61", "Did you mean 'fp16'"),
        ("g: fp16", "gg: fp16", "unknown graph 'gg'"),
        ("coreml", "corml", "Did you mean 'coreml'"),
        ("source: org/name", "source: a, task: text_encoder", "Did you mean 'text-encoder'"),
        ("source: org/name", "source: a, checkpoints: {glob: x, avg_last: 2}", "Did you mean 'average_last'"),
        ("source: org/name", "source: a, checkpoints: {glob: x, best: {metric: l}}", "mode: is missing"),
        ("source: org/name", "source: a, labels: [x]", "needs a classification `head`"),
        ("source: org/name, ", "", "`source` is missing"),
        (", buckets: [32, 64, 128]", "", "needs fixed lengths"),
        ("128", "0", "greater than 0"),
        ("128", "1000000", "less than or equal to 16384"),
        ("0.0001", ".nan", "finite"),
        ("  apple:", "  ../apple:", "part of a path"),
        ("graphs:\n", "models: {}\ngraphs:\n", "line 3: found duplicate key"),
        ("  g: {", "\tg: {", "line 4"),
        (CLEAN, "", "holds no settings"),
    ],
)
def test_a_mistake_is_named_with_its_fix(old, new, message):
    with pytest.raises(KilnError, match=f"^config.yaml.*{message}"):
        load(CLEAN.replace(old, new))


def test_overrides_merge_into_the_file():
    config = load(CLEAN, graphs={"g": {"buckets": ["16"]}})
    assert (config.graphs["g"].model, config.graphs["g"].buckets) == ("m", [16])


def test_the_committed_schema_is_current_and_judges_configs():
    assert (ROOT / "config.schema.json").read_text() == json_schema(), "run: edgekiln schema > config.schema.json"
    schema = json.loads(json_schema())
    for path in (ROOT / "config.yaml", *ROOT.glob("examples/*/config.yaml")):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
        load_config(path)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("buckets", "bukets")), schema)


def test_planning_the_default_project_needs_no_ml_library_and_no_hub():
    script = (
        "import sys; from edgekiln.commands.rules import read_rules; jobs = read_rules().rules.jobs_now();"
        "[job.code for job in jobs.lineage(jobs.job('results/release/apple'))];"
        "print(sorted({'torch', 'transformers', 'coremltools', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
