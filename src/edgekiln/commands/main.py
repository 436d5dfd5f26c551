"""Parses the command line. Each command imports its own module, so that none waits for another's libraries."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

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
    except BrokenPipeError:  # Whoever read the output, such as `head`, has enough.
        return 1
    except OSError as error:
        print(f"Error: {error.filename or 'edgekiln'}: {error.strerror or error}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="edgekiln", description="Building is done by plain `snakemake`.")
    parser.add_argument("--version", action="version", version=f"edgekiln {version('edgekiln')}")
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
    init.add_argument("--no-int8", action="store_true", help="with --model: keep ONNX in fp32, without trying int8")
    init.set_defaults(command=_init)

    run = commands.add_parser("run", help="run a release on one input and print the result as JSON")
    run.add_argument("release", metavar="RELEASE", help="a release's name or folder")
    given = run.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "input", nargs="?", metavar="INPUT", help="a text, a file, or a question as JSON; - reads standard input"
    )
    given.add_argument("--inputs", type=Path, metavar="PATH", help="a sample file or a folder; prints a line for each")
    run.add_argument("--graph", help="which graph, if the release has several")
    run.add_argument("--pair", metavar="TEXT", help="a second text: a document, a hypothesis or a context")
    run.add_argument("--prompt-name", metavar="NAME", help="which of a sentence embedder's prompts, such as query")
    run.add_argument("--threshold", type=float, metavar="T", help="a detector's lowest score; default: 0.5")
    run.add_argument("--label", dest="labels", action="append", metavar="TEXT", help="a zero-shot label; repeat it")
    run.add_argument("--save", type=Path, metavar="FILE", help="draw the boxes or the mask into this picture")
    run.add_argument("--language", metavar="CODE", help="the language that is spoken, such as de")
    run.add_argument("--max-new-tokens", type=int, metavar="N", help="where a model that writes text stops")
    run.add_argument("--system", metavar="TEXT", help="a chat model's system message")
    run.add_argument("--temperature", type=float, metavar="T", help="draw tokens at this temperature; 0 is greedy")
    run.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    run.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    run.add_argument("--seed", type=int, metavar="N", help="makes the draws repeatable")
    run.add_argument("--trust-code", action="store_true", help="allow a release to run its own host code")
    _add_client(run)
    run.set_defaults(command=_run)

    verify = commands.add_parser("verify", help="check a release's files and replay its golden data and test vectors")
    verify.add_argument("release", metavar="RELEASE", help="a release's name or folder")
    verify.add_argument("--out", type=Path, metavar="FILE", help="on a Mac; default: verification/RELEASE.json")
    verify.add_argument("--trust-code", action="store_true", help="allow its own host code to replay the vectors")
    _add_client(verify)
    verify.set_defaults(command=_verify)

    why = commands.add_parser("why", help="say what would be rebuilt for a result, and why")
    why.add_argument("target", metavar="TARGET", help="a release's name, or a path under results/")
    _add_config(why)
    why.set_defaults(command=_why)

    reproduce = commands.add_parser("reproduce", help="get a result as it was at a commit")
    reproduce.add_argument("revision", metavar="REV")
    reproduce.add_argument("target", metavar="TARGET", help="a release's name, or a path under results/")
    _add_config(reproduce)
    reproduce.add_argument("--out", type=Path, metavar="PATH", help="default: under .edgekiln/reproduced/")
    reproduce.add_argument("--rebuild", action="store_true", help="build it from the commit's inputs and compare")
    reproduce.set_defaults(command=_reproduce)

    _add_version_commands(commands)
    commands.add_parser("doctor", help="check the installation and the project").set_defaults(command=_doctor)
    commands.add_parser("schema", help="print the JSON Schema of config.yaml").set_defaults(command=_schema)
    return parser


def _add_version_commands(commands: Any) -> None:
    def on_release(name: str, description: str, command: Callable[[argparse.Namespace], None]) -> Any:
        parser = commands.add_parser(name, help=description)
        parser.add_argument("release", metavar="RELEASE", help="a release's name")
        parser.set_defaults(command=command)
        return parser

    history = on_release("history", "list the versions that a release has shipped", _history)
    history.add_argument("--json", action="store_true", help="print them as a list, oldest first")

    compare = on_release("compare", "compare two versions; by default the shipped one and the candidate", _compare)
    compare.add_argument("first", nargs="?", type=int, metavar="A", help="a version's number")
    compare.add_argument("second", nargs="?", type=int, metavar="B", help="default: the candidate")
    _add_config(compare)

    _add_config(on_release("accept", "let the next build ship the candidate that was stopped", _accept))

    rollback = on_release("rollback", "deliver an earlier version, and hold it until that is lifted", _rollback)
    either = rollback.add_mutually_exclusive_group()
    either.add_argument("version", nargs="?", type=int, metavar="VERSION", help="default: the one before")
    either.add_argument("--lift", action="store_true", help="let builds ship again")
    _add_config(rollback)

    inspect = commands.add_parser("inspect", help="say which checkpoint and version a folder or an artifact is")
    inspect.add_argument("path", metavar="PATH", help="a release's name or folder, or a single artifact")
    inspect.set_defaults(command=_inspect)

    collect = commands.add_parser("gc", help="drop earlier results from the cache, and keep every shipped version")
    collect.add_argument("--dry-run", action="store_true", help="only say how much that would free")
    collect.set_defaults(command=_collect)


def _add_client(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--client", choices=["kotlin"], help="use this library, and not the Python host; needs Java")


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", nargs="+", default=[], metavar="KEY=VALUE", help="as given to snakemake")
    parser.add_argument("--configfile", nargs="+", default=[], type=Path, metavar="FILE", help="as given to snakemake")


def _overrides(options: argparse.Namespace) -> dict[str, Any]:
    from edgekiln.store.snakemake import config_overrides

    return config_overrides(options.config, options.configfile)


def _history(options: argparse.Namespace) -> None:
    from edgekiln.commands.versions import show_history

    print(show_history(options.release, as_json=options.json))


def _compare(options: argparse.Namespace) -> None:
    from edgekiln.commands.versions import show_comparison

    print(*show_comparison(options.release, options.first, options.second, _overrides(options)), sep="\n")


def _accept(options: argparse.Namespace) -> None:
    from edgekiln.commands.versions import accept

    print(accept(options.release, _overrides(options)))


def _rollback(options: argparse.Namespace) -> None:
    from edgekiln.commands.versions import lift, roll_back

    lines = (
        [lift(options.release)] if options.lift else roll_back(options.release, options.version, _overrides(options))
    )
    print(*lines, sep="\n")


def _inspect(options: argparse.Namespace) -> None:
    from edgekiln.commands.inspect import inspect

    for line in inspect(options.path):
        print(line)


def _collect(options: argparse.Namespace) -> None:
    from edgekiln.commands.collect import collect

    print(collect(dry_run=options.dry_run))


def _init(options: argparse.Namespace) -> None:
    from edgekiln.commands.init import init

    if options.model:
        from edgekiln.commands.from_model.project import Wishes, init_from_model

        wishes = Wishes(options.samples, options.target, tries_smaller=not options.no_int8)
        lines = init_from_model(options.folder, options.model, wishes)
    elif options.samples or options.target or options.no_int8:
        raise KilnError("--samples, --target and --no-int8 belong to --model. Name a model, or leave them out.")
    else:
        lines = init(options.folder, options.example)
    for line in lines:
        print(line, flush=True)


def _run(options: argparse.Namespace) -> None:
    from edgekiln.commands.run import run

    run(options)


def _verify(options: argparse.Namespace) -> None:
    from edgekiln.commands.verify import verify_release

    for line in verify_release(options.release, options.out, options.client, trust_code=options.trust_code):
        print(line)


def _why(options: argparse.Namespace) -> None:
    from edgekiln.commands.why import why

    print(*why(options.target, _overrides(options)), sep="\n")


def _reproduce(options: argparse.Namespace) -> None:
    from edgekiln.commands.reproduce import reproduce

    reproduce(options.revision, options.target, options.out, _overrides(options), rebuild=options.rebuild)


def _doctor(options: argparse.Namespace) -> None:
    from edgekiln.commands.doctor import doctor

    doctor()


def _schema(options: argparse.Namespace) -> None:
    from edgekiln.config.load import json_schema

    print(json_schema(), end="")
