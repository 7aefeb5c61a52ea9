"""Comparisons of methods: their runs, statistics, verdict and report."""
