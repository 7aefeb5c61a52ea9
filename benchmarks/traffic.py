"""Counts the bytes that all-to-all collectives hand to other ranks, whoever calls them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist


@contextmanager
def metered() -> Iterator[list[int]]:
    """Yields a list that gains this rank's outgoing bytes at each call."""
    sent: list[int] = []
    all_to_all = dist.all_to_all_single

    def counting(output, input, output_split_sizes=None, input_split_sizes=None, *rest, **named):
        size = dist.get_world_size()
        own = input_split_sizes[dist.get_rank()] if input_split_sizes else len(input) // size
        sent.append((len(input) - own) * math.prod(input.shape[1:]) * input.element_size())
        return all_to_all(output, input, output_split_sizes, input_split_sizes, *rest, **named)

    with patch.object(dist, "all_to_all_single", counting):
        yield sent
