"""Finds the RoPE that turns one tensor into another.

Each step measures what the next one explains:

    windows      which channels form pairs: a rotation keeps each pair's length
    angles       how far each pair turned at each token, and how sure that is
    regular      frequencies and a first position, where angles grow evenly (lines, spectra, starts)
    irregular    16-bit rounding and stray positions, where they don't (ladder)
    naming       round numbers and a config's words for the frequencies
    confirm      the engine runs the answer, on more data than it was fitted to

`search` runs them in that order. A value is reported only if every answer that fits agrees on it.
"""
