"""Parsing the command line. Each command imports its own module, so that none waits for another's libraries."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from edgekiln.errors import KilnError


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    os.environ["DVC_NO_ANALYTICS"] = "1"
    try:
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
    init.set_defaults(command=_init)

    run = commands.add_parser("run", help="run a release on one input and print the result as JSON")
    run.add_argument("release", metavar="RELEASE", help="a release's name or folder")
    run.add_argument("input", metavar="INPUT", help="the text or audio file; - reads the text from standard input")
    run.add_argument("--graph", help="which graph, if the release has several")
    run.add_argument("--max-new-tokens", type=int, metavar="N", help="where a model that writes text stops")
    run.add_argument("--trust-code", action="store_true", help="allow a release to run its own host code")
    run.set_defaults(command=_run)

    verify = commands.add_parser("verify", help="check a release's files and replay its golden data")
    verify.add_argument("release", metavar="RELEASE", help="a release's name or folder")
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

    print(*init(options.folder), sep="\n")


def _run(options: argparse.Namespace) -> None:
    from edgekiln.host import load

    host = load(_release_folder(options.release), options.graph, trust_code=options.trust_code)
    limit = {} if options.max_new_tokens is None else {"max_new_tokens": options.max_new_tokens}
    if limit and not hasattr(host, "generate"):
        raise KilnError(f"{options.release}: writes no text. Leave out --max-new-tokens.")
    answer = host.answer(sys.stdin.read().strip() if options.input == "-" else options.input, **limit)
    print(json.dumps({"executed_by": host.executed_by} | answer, ensure_ascii=False))


def _verify(options: argparse.Namespace) -> None:
    from edgekiln.release.verify import verify

    for line in verify(_release_folder(options.release)):
        print(f"ok: {line}")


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


def _release_folder(name: str) -> Path:
    """Also quietens coremltools, which warns at import about other frameworks and about not being on a Mac."""
    import logging

    from edgekiln.config.paths import RELEASE
    from edgekiln.errors import nearest
    from edgekiln.pipeline.process import import_runtime

    logging.getLogger("coremltools").setLevel(logging.ERROR)
    built = Path(RELEASE.format(release=name))
    for folder in (built, Path(name)):
        if folder.is_dir():
            import_runtime(["coremltools"] if any(folder.glob("*.mlpackage")) else [])
            return folder
    names = [path.name for path in Path(RELEASE).parent.glob("*")]
    hint = nearest(Path(name).name, names) if names else "Build one with snakemake."
    raise KilnError(f"{name}: is neither a folder nor a built release. {hint}")
