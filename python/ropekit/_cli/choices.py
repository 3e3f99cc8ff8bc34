"""The words that flags and a dump's ropekit.json may hold."""

PAIRINGS = ("half", "interleaved", "interleaved_to_half")
LAYOUTS = ("thd", "htd", "bshd", "bhsd", "sbhd")
FILE_LAYOUTS = (*LAYOUTS, "bsd")  # a dump always has an axis for the heads
DTYPES = ("bfloat16", "float16", "float32", "float64")
