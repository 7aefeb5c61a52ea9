"""The docs' `aefs` commands and Python snippets run on a small log; their other commands parse."""

import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from aefs_rec.cli.main import main
from aefs_rec.config.commands import load_comparison
from aefs_rec.config.run import Config, load_config
from tests.command_lines import refusals
from tests.harness import ROOT, apart

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIG = '[data]\npath = "logs/"\nlabel = "click"\nignore = ["buy"]\n[train]\nmax_steps = 12\n'
SHORTER = {"compare": ["--seeds", "0", "--train.max-steps", "4"], "tune": ["--trials", "2"]}


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if kind == language]


def commands(page):
    """But for the stored configs, which take the full logs. Their commands are only parsed."""
    lines = "".join(blocks(page, "")).splitlines()
    return [line for line in lines if line.startswith("aefs ") and " configs/" not in line]


def other_commands(page):
    """Those that take too long to run, or need a cluster: in blocks, and within sentences."""
    program = r"(?:\w+=\S+ )?(?:make |torchx run dist|python -m benchmarks|benchmarks/\S+\.sh )"
    in_blocks = "".join(blocks(page, "")).splitlines()
    starts = f"{program}|torchx |python |aefs "
    found = [line for line in in_blocks if re.match(starts, line) and line not in commands(page)]
    return found + re.findall(f"`({program}[^`]*)`", page.read_text())


def log(seed, rows=800):
    generator = np.random.default_rng(seed)
    user, item = generator.integers(50, size=rows), generator.integers(30, size=rows)
    return pd.DataFrame(
        {
            "click": generator.random(rows) < 0.2 + 0.5 * (item % 2),
            "buy": generator.random(rows) < 0.3,
            "user": user,
            "item": [f"a{one}" for one in item],
            "price": item + 0.5,
            "tags": [["new", "red"][: one % 3] for one in item],
            "country": np.array(["fr", "de"])[user % 2],
        }
    )


def write_ratings(folder):
    """Made-up ones, in MovieLens's files."""
    rows = enumerate(log(4, 300).itertuples())
    files = {
        "ratings": [f"{r.user}::{r.item[1:]}::{1 + 4 * r.click}::{10**9 + at}" for at, r in rows],
        "users": [
            f"{user}::{'FM'[user % 2]}::25::{user % 5}::{10000 + user}" for user in range(50)
        ],
        "movies": [f"{item}::Film {item} ({1990 + item % 4})::Drama|War" for item in range(30)],
    }
    folder.mkdir()
    for name, lines in files.items():
        (folder / f"{name}.dat").write_text("\n".join(lines) + "\n")


def type_commands(folder, lines):
    os.chdir(folder)
    for line in lines:
        _, *words = shlex.split(line, comments=True)
        with ExitStack() as stack:
            if ">" in words:
                *words, _, target = words
                stack.enter_context(redirect_stdout(stack.enter_context(Path(target).open("w"))))
            main(words + SHORTER.get(words[0], []))


def follow(folder, page):
    import onnxruntime

    type_commands(folder, commands(page))
    frame = log(2, 5).assign(genres="Drama|War")
    names = {"frame": frame, "rows": frame, "onnxruntime": onnxruntime}
    for snippet in blocks(page, "python"):
        exec(snippet, names)
        if "class Bilinear" in snippet:
            Path("my_models.py").write_text(snippet)
            sys.path.append(str(folder))
            own = "aefs train --config day1.toml --model.backbone my_models:Bilinear --out own"
            named = "aefs evaluate own day2.parquet --model.backbone my_models:Bilinear"
            type_commands(folder, [own, named])


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "logs").mkdir()
    log(0).to_parquet(folder / "logs/part.parquet")
    log(1).to_parquet(folder / "day2.parquet")
    log(2).assign(request_id=range(800)).to_parquet(folder / "new.parquet")
    for seed, name in enumerate(("purchases.csv", "later.csv")):
        log(seed, 300)[["user", "item"]].to_csv(folder / name, index=False)
    log(3, 5)[["user"]].to_csv(folder / "users.csv", index=False)
    log(3, 20)[["item", "price"]].to_csv(folder / "offers.csv", index=False)
    write_ratings(folder / "ml-1m")
    for name in ("clicks.toml", "day1.toml"):
        (folder / name).write_text(CONFIG)
    apart(type_commands, folder, ["aefs train --config clicks.toml --out RUN"])
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) or blocks(page, "python")],
    ids=lambda p: p.name,
)
def test_a_page_can_be_followed(page, workplace, tmp_path):
    apart(follow, shutil.copytree(workplace, tmp_path / "copy"), page)


WRONG = {
    "make tests",
    "python -m benchmarks.latency --workload paper",
    "python -m benchmarks.latencies",
    "torchx run dist.ddp -j 1x2 aefs_rec/trian.py",
    "torchx run dist.ddp -j 1x2 aefs_rec/train.py --model.width 8",
    "torchx run dist.ddp -j 1x8 --gpu 4 -m benchmarks.speed",
    "TORCHXCONFIG=launch/lsf.torchxconfig torchx run dist.ddp aefs_rec/train.py",
}


def refuse_only_the_wrong(folder, lines):
    refused = refusals(folder, [*lines, *WRONG])
    assert refused.keys() == WRONG, {line: refused.get(line) for line in refused.keys() ^ WRONG}


def test_the_other_commands_are_accepted(workplace, tmp_path):
    shutil.copytree(workplace, tmp_path, dirs_exist_ok=True)
    for name in ("aefs_rec", "configs", "examples", "launch", ".torchxconfig"):
        (tmp_path / name).symlink_to(ROOT / name)
    lines = {line for page in PAGES for line in other_commands(page)}
    assert {line.split()[0] for line in lines} >= {"aefs", "make", "python", "torchx"}
    apart(refuse_only_the_wrong, tmp_path, sorted(lines))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_settings_exist(page, tmp_path):
    text, file = page.read_text(), tmp_path / "block.toml"
    for block in blocks(page, "toml"):
        file.write_text(block)
        load_config(file)
        load_comparison(file)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
    for section, key in re.findall(r"(?:`|--)(data|model|train)\.([a-z_-]+)", text):
        if key not in ("py", "txt", "json", "onnx"):
            assert hasattr(getattr(Config(), section), key.replace("-", "_")), key
