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
  int64_t rows[2];  // of the tables, for each axis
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
    position = read_integer(given.data, given.dtype,
                            given.strides.at(place.token) + axis * positions.axis_stride);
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

ROPEKIT_INLINE bool is_past_last_sequence(const Positions& positions, uint32_t number) {
  return number >= positions.boundaries.of_sequence(positions.sequence_count);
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

// Bisects cu_seqlens, so the time follows the token count alone, however uneven the sequences are.
ROPEKIT_INLINE void find_sequence(const Problem& problem, uint32_t number, Place& place) {
  const Positions& positions = problem.positions;
  uint32_t first = 0;
  ROPEKIT_NO_UNROLL
  for (uint32_t count = positions.sequence_count; count > 1; count -= count / 2) {
    if (positions.boundaries.of_sequence(first + count / 2) <= number) first += count / 2;
  }
  if (is_past_last_sequence(positions, number) || positions.sequence_count == 0) {
    place.fate = positions.tokens_end_early ? Fate::skip : Fate::pass;
    return;
  }
  const int64_t start = positions.boundaries.of_sequence(first);
  const int64_t end = positions.boundaries.of_sequence(first + 1);
  // Tokens of a malformed sequence pass through. check_boundary reports the cause.
  if (start < 0 || start > number || end > problem.tokens.count) place.fate = Fate::pass;
  place.sequence = first;
  place.index = number - static_cast<uint32_t>(start);
}

template <class Report>
ROPEKIT_INLINE void find_slot(const Stages& stages, uint32_t number, Place& place,
                              const Report& report) {
  const int64_t slot = stages.slots.at(place.token);
  const bool past_end = slot >= stages.slot_count;
  if (rarely(past_end)) report(Fault{Fault::Kind::slot, number, slot, stages.slot_count});
  place.slot = past_end ? -1 : slot;
  if (slot < 0) place.fate = Fate::pass;
  if (stages.data_is_paged) {
    if (place.slot < 0) place.fate = Fate::skip;
    place.index = 0;  // a shift turns every key by its delta alone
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

// Finds the place of token `number`, and calls report(Fault) for what is wrong with it. `stages` is
// null in a plain kernel.
template <class Report>
ROPEKIT_INLINE Place locate(const Problem& problem, const Stages* stages, uint32_t number,
                            const Report& report) {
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
  const auto rotates = [&] { return place.fate == Fate::rotate; };

  if (rarely(!positions.plain) && positions.boundaries.data != nullptr) {
    lookup::find_sequence(problem, number, place);
  }
  if (stages != nullptr && stages->slots.data != nullptr && rotates()) {
    lookup::find_slot(*stages, number, place, report);
  }
  if (rarely(!positions.plain) && rotates()) {
    if (positions.offsets.data != nullptr) lookup::add_offsets(positions, place);
    if (positions.fractional) lookup::check_finite(positions, number, place, report);
  }
  if (problem.source != Source::frequencies && rotates()) {
    lookup::find_row(problem, number, 0, place, report);
    if (rarely(problem.tables.one_per_block)) lookup::find_row(problem, number, 1, place, report);
  }
  return place;
}

ROPEKIT_INLINE Token page_and_row(const Stages& stages, int64_t slot) {
  const auto number = static_cast<uint32_t>(slot);
  return {stages.page_size.quotient(number), stages.page_size.remainder(number)};
}

}  // namespace ropekit::core
