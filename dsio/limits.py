"""Bounds on input, set above real use. docs/sources.md lists them."""

VALUE_BYTES = 2 * 10**9  # Arrow's `binary` has 32-bit offsets
SAMPLE_BYTES = 4 * 10**9
UNPACKED_BYTES = 2**28
TAR_EXTENSION_BYTES = 2**20
JSON_DEPTH = 100
COLUMNS = 2000
LINE_CHARACTERS = 2**24
IMAGE_PIXELS = 178_956_970  # where Pillow, and so Hugging Face, stops too

# Past these a value is kept as JSON text, not refused.
STRUCT_FIELDS = 256
NESTING = 20
