"""Typed settings, presets and config files."""
