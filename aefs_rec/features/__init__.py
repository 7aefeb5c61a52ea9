"""Fields, vocabularies and the encoding of raw values. Imports no torch."""
