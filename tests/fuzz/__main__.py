"""Runs one fuzz target under atheris. Flags such as -max_total_time=60 go to libFuzzer."""

import argparse
import importlib
import sys
from pathlib import Path

import atheris

from tests.fuzz import TARGETS


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument(
        "--folder", type=Path, default=Path(".fuzz"), help="for the corpus and failing inputs"
    )
    args, libfuzzer_flags = parser.parse_known_args()
    with atheris.instrument_imports(include=["splitserve"]):
        target = importlib.import_module(f"tests.fuzz.{args.target}")

    folder = args.folder / args.target
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    dictionary = folder / "words"
    escaped_words = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    dictionary.write_text("".join(f'"{word}"\n' for word in escaped_words))

    defaults = [
        f"-dict={dictionary}",
        f"-artifact_prefix={folder}/",
        "-max_total_time=180",
        "-max_len=1024",
        "-timeout=20",
        "-print_final_stats=1",
    ]
    atheris.Setup([sys.argv[0], *defaults, *libfuzzer_flags, str(corpus)], target.check)
    atheris.Fuzz()


main()
