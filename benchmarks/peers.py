"""Logistic regression and LightGBM, on the rows and the vocabularies of our own runs."""

import time
from dataclasses import dataclass

import lightgbm
import msgspec
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from aefs_rec.config.data import DataConfig
from aefs_rec.data.prepare import SPLITS, prepare
from aefs_rec.data.source import encode_files
from aefs_rec.features.block import Block, concatenate
from aefs_rec.features.schema import Schema
from aefs_rec.metrics import auc, measure_quality

INVERSE_PENALTIES = (0.02, 0.05, 0.15, 0.5, 1.5, 5.0)
TREES = {"objective": "binary", "num_leaves": 63, "learning_rate": 0.05}
MOST_TREES, PATIENCE = 3000, 50


@dataclass
class Split:
    block: Block
    numbers: pd.DataFrame
    """The numeric columns as the file has them: trees find their own thresholds."""


def read_splits(files: DataConfig) -> tuple[Schema, list[Split]]:
    encoder, splits = prepare(files).encoder, []
    for path in (files.path, files.valid_path, files.test_path):
        if files.format == "criteo":
            names = [f"I{number}" for number in range(1, 14)]
            numbers = pd.read_csv(path, sep="\t", usecols=range(1, 14), names=names)
        else:
            names = [field.name for field in files.fields if field.kind == "dense"]
            numbers = pd.read_parquet(path, columns=names)
        splits.append(
            Split(
                concatenate(list(encode_files(path, encoder, labelled=True, format=files.format))),
                numbers,
            )
        )
    return encoder.schema, splits


def indicators(schema: Schema, block: Block) -> list[sparse.csr_matrix]:
    """[samples, ids] for each field: the factor by which our models multiply each id's row."""
    rows, singles = np.arange(len(block)), block.ids.shape[1]
    factors = np.hstack([np.ones((len(rows), schema.count("sparse")), np.float32), block.values])
    entries = [(factors[:, at], rows, block.ids[:, at]) for at in range(singles)]
    lengths = block.list_lengths
    lists = np.split(block.list_ids[block.by_field()], lengths.sum(0).cumsum())
    for scales, counts, ids in zip(block.list_scales.T, lengths.T, lists, strict=False):
        entries.append((scales.repeat(counts), rows.repeat(counts), ids))
    return [
        sparse.csr_matrix((values, tuple(places)), (len(rows), field.rows))
        for field, (values, *places) in zip(schema.fields, entries, strict=True)
    ]


def logistic_regression(schema: Schema, splits: list[Split]) -> list[np.ndarray]:
    """The penalty falls until the validation AUC does."""
    inputs = [sparse.hstack(indicators(schema, one.block), "csr") for one in splits]
    model, best = LogisticRegression(max_iter=1000, warm_start=True), (0.0, [])
    for inverse_penalty in INVERSE_PENALTIES:
        model.set_params(C=inverse_penalty).fit(inputs[0], splits[0].block.labels)
        logits = [model.decision_function(one) for one in inputs[1:]]
        if (reached := auc(logits[0], splits[1].block.labels)) < best[0]:
            break
        best = reached, logits
    return best[1]


def boosted_trees(schema: Schema, splits: list[Split]) -> list[np.ndarray]:
    """Single ids are categories, numbers are numbers, and a list is a column for each id."""
    singles = schema.names[: len(schema) - schema.count("multi")]
    categories = [at for at, name in enumerate(singles) if name not in splits[0].numbers]

    def matrix(split: Split) -> sparse.csr_matrix:
        columns = split.block.ids[:, categories], split.numbers.to_numpy(np.float32)
        lists = [one > 0 for one in indicators(schema, split.block)[len(singles) :]]
        return sparse.hstack([*map(sparse.csr_matrix, columns), *lists], "csr", np.float32)

    inputs = [matrix(one) for one in splits]
    train, valid = (
        lightgbm.Dataset(rows, split.block.labels, categorical_feature=[*range(len(categories))])
        for rows, split in zip(inputs[:2], splits, strict=False)
    )
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    model = lightgbm.train(TREES | {"verbosity": -1}, train, MOST_TREES, [valid], callbacks=[stop])
    return [model.predict(one, raw_score=True) for one in inputs[1:]]


PEERS = {"logistic regression": logistic_regression, "LightGBM": boosted_trees}


def run_peer(name: str, files: DataConfig) -> dict:
    """The validation and test figures, as a run's `metrics.json` has them. No seed matters."""
    schema, splits = read_splits(files)
    started = time.process_time()
    logits = PEERS[name](schema, splits)
    figures = {"cpu_seconds": time.process_time() - started}
    for split, scores, rows in zip(SPLITS[1:], logits, splits[1:], strict=True):
        figures[split] = msgspec.to_builtins(measure_quality(scores, rows.block.labels))
    return figures
