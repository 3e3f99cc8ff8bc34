// From a token to its sequence, its position and its slot, on the host and on the device. Whatever
// the index tensors hold, nothing here reads outside them.
#pragma once

#include "core/fault.hpp"
#include "core/problem.hpp"

namespace ropekit::core {

enum class Fate : int32_t {
  rotate,
  pass,  // padding, or a fault: the output is a copy of the input
  skip,  // neither read nor written
};

struct Place {
  Token token;
  Fate fate;
  uint32_t sequence;
  uint32_t index;  // in its sequence
  int64_t offset;
  int64_t rows[2];  // the whole positions on the first axis and, for a second table, the second
  int64_t slot;     // negative: nothing is cached
};

// Offsets are bounded so that a sum that wraps lands far from every table row.
inline constexpr int64_t kMaxOffset = int64_t{1} << 61;

ROPEKIT_INLINE int64_t wrapping_sum(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

ROPEKIT_INLINE int64_t whole_position(const Positions& positions, const Place& place,
                                      uint32_t axis) {
  const Indices& given = positions.given;
  int64_t position = place.index;
  if (given.data != nullptr) {
    position = given.value(given.words_at(place.token, axis * positions.axis_stride));
  } else if (rarely(positions.on_grid)) {
    const Divider& width = positions.grid_width;
    position = axis == 0 ? width.quotient(place.index) : width.remainder(place.index);
  }
  return wrapping_sum(position, place.offset);
}

ROPEKIT_INLINE double real_position(const Positions& positions, const Place& place, uint32_t axis) {
  if (!positions.fractional) return static_cast<double>(whole_position(positions, place, axis));
  const Indices& given = positions.given;
  const int64_t index = given.strides.at(place.token) + axis * positions.axis_stride;
  const double position = given.dtype == ROPEKIT_FLOAT64
                              ? static_cast<const double*>(given.data)[index]
                              : static_cast<const float*>(given.data)[index];
  return position + static_cast<double>(place.offset);
}

// The low word of an entry of cu_seqlens, which is all of a valid one. It is one load in either
// type.
ROPEKIT_INLINE int32_t short_boundary(const Positions& positions, uint32_t index) {
  const Indices& boundaries = positions.boundaries;
  const int64_t step = boundaries.strides.outer * (boundaries.dtype == ROPEKIT_INT64 ? 8 : 4);
  return static_cast<int32_t>(read_word(static_cast<const char*>(boundaries.data) + index * step));
}

ROPEKIT_INLINE bool is_past_last_sequence(const Positions& positions, uint32_t number) {
  return static_cast<int32_t>(number) >= short_boundary(positions, positions.sequence_count);
}

template <class Report>
ROPEKIT_INLINE void check_boundary(const Problem& problem, uint32_t index, const Report& report) {
  const Indices& boundaries = problem.positions.boundaries;
  const int64_t value = boundaries.of_sequence(index);
  const bool ordered = index == 0 ? value == 0 : value >= boundaries.of_sequence(index - 1);
  if (!ordered || value > problem.tokens.count) {
    report(Fault{Fault::Kind::boundary, index, value, problem.tokens.count});
  }
}

namespace lookup {

// Searches cu_seqlens, so the time follows the token count alone, however uneven the sequences are.
// A step's loads travel together, so cutting in four waits half as often as bisecting.
ROPEKIT_INLINE uint32_t last_sequence_up_to(const Positions& positions, uint32_t number) {
  constexpr uint32_t kParts = 4;
  const uint32_t last = positions.sequence_count - 1;
  uint32_t first = 0;
  ROPEKIT_NO_UNROLL
  for (uint32_t count = positions.sequence_count; count > 1;) {
    count = ceil_div(count, kParts);
    uint32_t passed = 0;
    ROPEKIT_UNROLL
    for (uint32_t part = 1; part < kParts; ++part) {
      const int32_t start = short_boundary(positions, least(first + part * count, last));
      passed += start <= static_cast<int32_t>(number) ? 1 : 0;
    }
    first = least(first + passed * count, last);
  }
  return first;
}

ROPEKIT_INLINE void find_sequence(const Problem& problem, uint32_t number, Place& place) {
  const Positions& positions = problem.positions;
  const uint32_t sequence = last_sequence_up_to(positions, number);
  const int64_t start = positions.boundaries.of_sequence(sequence);
  const int64_t end =
      positions.boundaries.of_sequence(least(sequence + 1, positions.sequence_count));
  place.sequence = sequence;
  place.index = number - static_cast<uint32_t>(start);
  // Padding passes through, and so does a malformed sequence, which check_boundary reports.
  if (start < 0 || start > number || end <= number || end > problem.tokens.count) {
    const bool absent = positions.tokens_end_early && is_past_last_sequence(positions, number);
    place.fate = absent ? Fate::skip : Fate::pass;
  }
}

ROPEKIT_INLINE void add_offsets(const Positions& positions, Place& place) {
  const int64_t offset = positions.given.data != nullptr
                             ? positions.offsets.at(place.token)
                             : positions.offsets.of_sequence(place.sequence);
  place.offset += offset < -kMaxOffset ? -kMaxOffset : least(offset, int64_t{kMaxOffset});
}

template <class Report>
ROPEKIT_INLINE void check_finite(const Positions& positions, uint32_t number, Place& place,
                                 const Report& report) {
  ROPEKIT_NO_UNROLL
  for (int32_t axis = 0; axis < positions.axis_count; ++axis) {
    const double position = real_position(positions, place, axis);
    if (position * 0 != 0) {
      report(Fault{Fault::Kind::infinite_position, number, bit_cast<int64_t>(position), 0});
      place.fate = Fate::pass;
    } else if (positions.max_length != 0 &&
               position + 1 > static_cast<double>(positions.max_length)) {
      report(Fault{Fault::Kind::short_seq_len, number, bit_cast<int64_t>(position),
                   positions.max_length});
      place.fate = Fate::pass;
    }
  }
}

template <class Report>
ROPEKIT_INLINE void find_row(const Problem& problem, uint32_t number, uint32_t axis, Place& place,
                             const Report& report) {
  const int64_t row = whole_position(problem.positions, place, axis);
  const int64_t rows = problem.tables.of_axis[axis].rows;
  place.rows[axis] = row;
  if (rarely(static_cast<uint64_t>(row) >= static_cast<uint64_t>(rows))) {
    report(Fault{Fault::Kind::position, number, row, rows});
    place.fate = Fate::pass;
  }
}

}  // namespace lookup

// Finds the sequence and position of token `number`, and calls report(Fault) if that is bad.
// kPlain promises that positions.plain holds.
template <bool kPlain = false, class Report>
ROPEKIT_INLINE Place find_position(const Problem& problem, uint32_t number, const Report& report) {
  const Positions& positions = problem.positions;
  const Token token = problem.tokens.at(number);
  const bool swapped = problem.tokens.batch_is_inner;
  Place place{.token = token,
              .fate = Fate::rotate,
              .sequence = swapped ? token.inner : token.outer,
              .index = swapped ? token.outer : token.inner,
              .offset = positions.offset,
              .rows = {0, 0},
              .slot = -1};
  if (!kPlain && rarely(!positions.plain)) {
    if (positions.ignores_index) place.index = 0;
    if (positions.boundaries.data != nullptr) lookup::find_sequence(problem, number, place);
    if (place.fate != Fate::rotate) return place;
    if (positions.offsets.data != nullptr) lookup::add_offsets(positions, place);
    if (positions.fractional || positions.max_length != 0) {
      lookup::check_finite(positions, number, place, report);
    }
  }
  if (problem.source != Source::frequencies) {
    lookup::find_row(problem, number, 0, place, report);
    if (rarely(problem.tables.one_per_block)) lookup::find_row(problem, number, 1, place, report);
  } else if (!positions.fractional) {
    place.rows[0] = whole_position(positions, place, 0);
  }
  return place;
}

// The position of such a token is never an error.
ROPEKIT_INLINE bool has_padding_slot(const Stages& stages, Token token) {
  return stages.slots.data != nullptr && stages.slots.at(token) < 0;
}

// Returns `slot` if the token is to be cached there, and otherwise -1. Settles the token's fate.
template <class Report>
ROPEKIT_INLINE int64_t usable_slot(const Stages& stages, uint32_t number, int64_t slot, Fate& fate,
                                   const Report& report) {
  if (!rarely(fate != Fate::rotate ||
              static_cast<uint64_t>(slot) >= static_cast<uint64_t>(stages.slot_count))) {
    return slot;
  }
  if (fate == Fate::rotate && slot >= 0) {
    report(Fault{Fault::Kind::slot, number, slot, stages.slot_count});
  }
  if (slot < 0) fate = Fate::pass;
  if (stages.data_is_paged) fate = Fate::skip;
  return -1;
}

// The position and the slot together. A GPU finds them on different threads.
template <class Report>
ROPEKIT_INLINE Place locate(const Problem& problem, const Stages* stages, uint32_t number,
                            const Report& report) {
  if (stages == nullptr || stages->slots.data == nullptr) {
    return find_position(problem, number, report);
  }
  Place place = find_position(problem, number, [&](const Fault& fault) {
    if (!has_padding_slot(*stages, problem.tokens.at(number))) report(fault);
  });
  place.slot = usable_slot(*stages, number, stages->slots.at(place.token), place.fate, report);
  return place;
}

ROPEKIT_INLINE Token page_and_row(const Divider& page_size, int64_t slot) {
  const auto number = static_cast<uint32_t>(slot);
  return {page_size.quotient(number), page_size.remainder(number)};
}

}  // namespace ropekit::core
