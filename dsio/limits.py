"""Defines the limits that protect against hostile or damaged input. Each is well above the needs of real data."""

VALUE_BYTES = 2 * 10**9  # one value, because Arrow's `binary` has 32-bit offsets
SAMPLE_BYTES = 4 * 10**9  # all tar members of one sample
UNPACKED_BYTES = 2**28  # one decompressed value
UNPACKED_SAMPLE_BYTES = 2**29  # what decompression adds to one sample
PARSED_BYTES = 2**29  # the Python objects for one JSON or MessagePack value
VALUE_CELLS = 2**26  # the number of structs in one value, times their number of fields
TAR_EXTENSION_BYTES = 2**20  # one extended tar header
JSON_DEPTH = 100
COLUMNS = 2000
LINE_CHARACTERS = 2**24
IMAGE_PIXELS = 178_956_970  # the limit of Pillow, and so of Hugging Face

# A value that exceeds these limits is stored as JSON text, and not refused.
STRUCT_FIELDS = 256
SPARSE_LEAVES = 1024  # the fields of all structs, at any depth, where most are null
SPARSE_CELLS = 2**24
NESTING = 20
