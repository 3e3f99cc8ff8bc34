"""Finds the RoPE that maps one tensor to another.

Each step measures what the next one explains:

    search       what else lies between the tensors: a layout, a permutation, a norm (norms)
    windows      which channels form pairs: a rotation keeps each pair's length
    angles       each pair's angle at each token, with its variance (noise)
    candidates   the fits to try, from these three:
    regular      frequencies and a first position, where the angles are linear in the position
    irregular    16-bit rounding, uneven positions and reciprocal frequencies, where they are not
    axes         each pair's position axis, where there are several
    naming       round numbers and a config's words for the frequencies
    confirm      the engine runs the answer on every row
    answer       the report, and its sentences (findings)

A value is reported only if every answer that fits agrees on it. These words recur:

    row          the channels of one head of one token
    start        the first token's position
    sigma        a standard deviation
    chi-square   a squared error divided by its variance
    information  one over a variance
    cost         -2 log likelihood, which for Gaussian errors is a sum of chi-squares
"""
