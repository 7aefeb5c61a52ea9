"""Batches of distinct ids, and the embeddings built from their rows."""
