"""Why and where a model is good: what each field adds, and its metrics by group."""
