"""The words that flags and a dump's note may hold."""

PAIRINGS = ("half", "interleaved", "interleaved_to_half")
LAYOUTS = ("thd", "htd", "bshd", "bhsd", "sbhd")
DTYPES = ("bfloat16", "float16", "float32", "float64")
