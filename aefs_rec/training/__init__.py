"""The pipeline, the loop and what they store."""
