"""Parses the command line. Each command imports its own module, so that none waits for another's libraries."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.extras import naming_extras


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    os.environ["DVC_NO_ANALYTICS"] = "1"
    try:
        with naming_extras():
            options.command(options)
    except KilnError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"Error: {error.filename or 'edgekiln'}: {error.strerror or error}.", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="edgekiln", description="Building is done by plain `snakemake`.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="make a project, with git and DVC set up")
    init.add_argument("folder", type=Path, metavar="DIR")
    kinds = init.add_mutually_exclusive_group()
    kinds.add_argument("--example", metavar="NAME", help="start from an example, such as own-model")
    kinds.add_argument(
        "--own-model",
        dest="example",
        action="store_const",
        const="starter",
        help="start from a template for your module",
    )
    kinds.add_argument("--model", metavar="ID_OR_FOLDER", help="write a config for this model")
    init.add_argument(
        "--samples", type=Path, metavar="PATH", help="with --model: a file of texts, a manifest or a folder"
    )
    init.add_argument(
        "--target",
        action="append",
        metavar="NAME",
        help="with --model: by default coreml, onnx and executorch, where installed",
    )
    init.set_defaults(command=_init)

    run = commands.add_parser("run", help="run a release on one input and print the result as JSON")
    run.add_argument("release", metavar="RELEASE", help="a release's name or folder")
    run.add_argument("input", metavar="INPUT", help="a text, a file, or a question as JSON; - reads standard input")
    run.add_argument("--graph", help="which graph, if the release has several")
    run.add_argument("--pair", metavar="TEXT", help="a second text: a document, a hypothesis or a context")
    run.add_argument("--prompt-name", metavar="NAME", help="which of a sentence embedder's prompts, such as query")
    run.add_argument("--language", metavar="CODE", help="the language that is spoken, such as de")
    run.add_argument("--max-new-tokens", type=int, metavar="N", help="where a model that writes text stops")
    run.add_argument("--system", metavar="TEXT", help="a chat model's system message")
    run.add_argument("--temperature", type=float, metavar="T", help="draw tokens at this temperature; 0 is greedy")
    run.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    run.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    run.add_argument("--seed", type=int, metavar="N", help="makes the draws repeatable")
    run.add_argument("--trust-code", action="store_true", help="allow a release to run its own host code")
    run.set_defaults(command=_run)

    verify = commands.add_parser("verify", help="check a release's files and replay its golden data")
    verify.add_argument("release", metavar="RELEASE", help="a release's name or folder")
    verify.add_argument("--out", type=Path, metavar="FILE", help="on a Mac; default: verification/RELEASE.json")
    verify.set_defaults(command=_verify)

    why = commands.add_parser("why", help="say what would be rebuilt for a result, and why")
    why.add_argument("target", metavar="TARGET", help="a path under results/")
    why.set_defaults(command=_why)

    reproduce = commands.add_parser("reproduce", help="get a result as it was at a commit")
    reproduce.add_argument("revision", metavar="REV")
    reproduce.add_argument("target", metavar="TARGET", help="a path under results/")
    reproduce.add_argument("--out", type=Path, metavar="PATH", help="default: under .edgekiln/reproduced/")
    reproduce.add_argument("--rebuild", action="store_true", help="build it from the commit's inputs and compare")
    reproduce.set_defaults(command=_reproduce)

    commands.add_parser("doctor", help="check the installation and the project").set_defaults(command=_doctor)
    commands.add_parser("schema", help="print the JSON Schema of config.yaml").set_defaults(command=_schema)
    return parser


def _init(options: argparse.Namespace) -> None:
    from edgekiln.commands.init import init

    if options.model:
        from edgekiln.commands.from_model.project import init_from_model

        lines = init_from_model(options.folder, options.model, options.samples, options.target)
    elif options.samples or options.target:
        raise KilnError("--samples and --target belong to --model. Name a model, or leave them out.")
    else:
        lines = init(options.folder, options.example)
    print(*lines, sep="\n")


def _run(options: argparse.Namespace) -> None:
    from edgekiln.commands.run import run

    run(options)


def _verify(options: argparse.Namespace) -> None:
    from edgekiln.commands.verify import verify_release

    for line in verify_release(options.release, options.out):
        print(line)


def _why(options: argparse.Namespace) -> None:
    from edgekiln.commands.why import why

    print(*why(options.target), sep="\n")


def _reproduce(options: argparse.Namespace) -> None:
    from edgekiln.commands.reproduce import reproduce

    reproduce(options.revision, options.target, options.out, rebuild=options.rebuild)


def _doctor(options: argparse.Namespace) -> None:
    from edgekiln.commands.doctor import doctor

    doctor()


def _schema(options: argparse.Namespace) -> None:
    from edgekiln.config.load import json_schema

    print(json_schema(), end="")
