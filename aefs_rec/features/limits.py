"""Sizes past which input is refused. Each is well above real use."""

MAX_FIELDS = 4096
MAX_LIST_LENGTH = 10_000
MAX_LINE_BYTES = 16 * 2**20
MAX_TABLE_ROWS = 2**31 - 1
"""Over all tables: ids are 32-bit, and the tables are laid end to end."""
