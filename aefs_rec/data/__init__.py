"""Raw formats, preparation and the reader. Imports no torch."""
