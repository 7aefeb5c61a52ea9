"""AEFS in the place of an `EmbeddingBagCollection`, for models that have their own trainer."""
