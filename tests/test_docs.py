"""The manual against the product."""

import json
import re
from importlib import import_module

from projects import ROOT

from edgekiln.commands.main import _parser
from edgekiln.config.load import json_schema, load_config

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {name}#{anchor}"


def test_every_key_and_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    keys = {key for section in json.loads(json_schema())["$defs"].values() for key in section.get("properties", ())}
    commands = _parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for command in commands for flag in re.findall(r"--[\w-]+", command.format_usage())}
    assert [name for name in keys | flags if not re.search(rf"[`. {{]{name}[`:. ,}}]", manual)] == []


def test_every_whole_config_in_the_manual_is_valid(tmp_path):
    blocks = [block for page in PAGES for block in re.findall(r"```yaml\n(models:.*?)```", page.read_text(), re.DOTALL)]
    assert blocks
    for block in blocks:
        (tmp_path / "config.yaml").write_text(block)
        assert load_config().releases


def test_every_name_that_the_manual_and_the_examples_import_is_there():
    texts = [path.read_text() for path in (*PAGES, *ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/*/Snakefile"))]
    imports = {found for text in texts for found in re.findall(r"from (edgekiln\.[\w.]+) import ([\w, ]+)", text)}
    assert len(imports) > 10
    for module, names in imports:
        assert all(hasattr(import_module(module), name) for name in names.replace(",", " ").split())
