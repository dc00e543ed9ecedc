"""Input past these limits is refused at once. Each is well above what a trillion-parameter model needs."""

PICKLE_BYTES = 1 << 30  # DCP's index takes about 250 bytes a chunk
PICKLE_CLASSES = 2_000
JSON_BYTES = 100_000_000  # the safetensors library's own limit on a header
ZIP_DIRECTORY_BYTES = 1 << 28
NESTING = 100
KEY_VALUES = 100  # in one key of a pickled dict or set
CALL_ARGUMENTS = 256  # for one object of a pickle
INTEGER_BYTES = 1024
TENSORS = 2_000_000
CHUNKS = 4_000_000
AXES = 16
TENSOR_BYTES = 1 << 48
REPEATED_BYTES = 1 << 26  # how large a tensor may be that is larger than its storage, as `expand` makes
RANKS = 100_000
