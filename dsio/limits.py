"""Bounds on input, set above real use. docs/sources.md lists them."""

VALUE_BYTES = 2 * 10**9  # Arrow's `binary` has 32-bit offsets
SAMPLE_BYTES = 4 * 10**9
UNPACKED_BYTES = 2**28
UNPACKED_SAMPLE_BYTES = 2**29
PARSED_BYTES = 2**29  # of the Python objects for one JSON or MessagePack value
VALUE_CELLS = 2**26  # the structs in one value, times their fields
TAR_EXTENSION_BYTES = 2**20
JSON_DEPTH = 100
COLUMNS = 2000
LINE_CHARACTERS = 2**24
IMAGE_PIXELS = 178_956_970  # where Pillow, and so Hugging Face, stops too

# Past these a value is kept as JSON text, not refused.
STRUCT_FIELDS = 256
SPARSE_LEAVES = 1024  # the fields of all structs, at any depth, where most are null
SPARSE_CELLS = 2**24
NESTING = 20
