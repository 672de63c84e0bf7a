"""Fuzzes one target with atheris.

    PYTHONPATH=tests python -m fuzz.run TARGET FOLDER [libFuzzer's options]

FOLDER keeps the corpus, and any input that fails. Give such a file in its place to run it again.

The Rust code guides the fuzzer, and has its memory checked, if the extension is built with
`--target` set, `RUSTC_BOOTSTRAP=1`, and these `RUSTFLAGS`:

    -Zsanitizer=address -Cdebug-assertions -Cpasses=sancov-module
    -Cllvm-args=-sanitizer-coverage-level=3 -Cllvm-args=-sanitizer-coverage-pc-table
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters

Then run with `PYTHONMALLOC=malloc`, `ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1`, and
`LD_PRELOAD` set to atheris's `asan_with_fuzzer.so`.
"""

import pathlib
import random
import sys
import warnings

import atheris

from fuzz import targets


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    changed = targets.mutated_json(data, rng) if rng.random() < 0.6 else None
    return (changed or atheris.Mutate(data, max_size))[:max_size]


def main(name, place, *options):
    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["fedcore", "zipfile"]):
        target = targets.load(name)
        seeds = target.seeds()
    place = pathlib.Path(place)
    if not place.is_file():
        place.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (place / f"seed-{number}").write_bytes(seed)
    limits = [
        "-max_total_time=60",
        "-timeout=10",
        "-rss_limit_mb=2000",
        f"-artifact_prefix={place}/",
    ]
    atheris.Setup([sys.argv[0], str(place), *limits, *options], target, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in targets.MODULES:
        sys.exit(f"{__doc__}\nThe targets: {', '.join(targets.MODULES)}.")
    main(*sys.argv[1:])
