"""Finds the RoPE that maps one tensor to another.

Each step measures what the next one explains, and `search` runs them in this order:

    windows      which channels form pairs: a rotation keeps each pair's length
    angles       each pair's angle at each token, with its variance
    regular      frequencies and a first position, where the angles are linear in the position
    irregular    16-bit rounding and uneven positions, where they are not
    naming       round numbers and a config's words for the frequencies
    confirm      the engine runs the answer, on more data than it was fitted to

A value is reported only if every answer that fits agrees on it. These words recur:

    row          the channels of one head of one token
    start        the first token's position
    sigma        a standard deviation
    chi-square   a squared error divided by its variance
    information  one over a variance
    cost         -2 log likelihood, which for Gaussian errors is a sum of chi-squares
"""
