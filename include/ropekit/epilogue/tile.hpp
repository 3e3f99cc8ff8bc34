// Takes a thread's accumulators through the pipeline, head by head:
//
//   bias -> norm -> rotate -> the operand's output
//
// It includes nothing of CUTLASS, and also compiles for the host.
#pragma once

#include "ropekit/epilogue/head.hpp"

namespace ropekit::epilogue {

// Where a thread's accumulators lie in the product. Each of the tile's kMmas instructions gives it
// two rows, 8 apart, and a quarter of their kColumns values.
template <int kMmas, int kColumns>
struct ThreadTile {
  static constexpr int kRows = 2 * kMmas;
  static_assert(kRows <= 4, "each lane of a quad looks up one of its rows");

  uint32_t first_row;
  uint32_t mma_stride;  // in rows
  uint32_t first_column;
  uint32_t row_count;  // of the product; a tile may reach past it

  [[nodiscard]] ROPEKIT_INLINE uint32_t row(uint32_t index) const {
    return first_row + index / 2 * mma_stride + index % 2 * 8;
  }
};

// A whole tile's part of the product.
struct TileExtent {
  uint32_t first_row;
  uint32_t rows;  // that exist
  uint32_t first_column;
  uint32_t columns;
};

// Starts the loads that finish_tile would wait for. A spare warp, which has few registers, calls it
// during the main loop.
template <class T, int kHeadSize, class Tokens>
ROPEKIT_INLINE void prefetch_tile(const Arguments& arguments, const Tokens& tokens,
                                  const TileExtent& tile, uint32_t lane) {
  constexpr uint32_t kLanes = 32;
  // A sector holds four indices, or four frequencies.
  if (4 * lane < tile.rows) tokens.prefetch(tile.first_row + 4 * lane);
  if (4 * lane < kHeadSize / 2)
    prefetch(device::detail::as_generic(&arguments.window)->turns + 4 * lane);

  const uint32_t column = tile.first_column + lane * (tile.columns / kLanes);
  const HeadPlace place = arguments.place_of(column / kHeadSize);
  if (place.operand == kOperandCount) return;
  const auto prefetch_value = [&](const Parameter& parameter, uint32_t channel) {
    if (parameter.data == nullptr) return;
    const uint64_t index = uint64_t{place.index} * parameter.head_stride + channel;
    prefetch(static_cast<const char*>(parameter.data) +
             index * (parameter.is_float32 ? sizeof(float) : sizeof(T)));
  };
  const Operand& operand = arguments.operands[place.operand];
  prefetch_value(operand.bias, column % kHeadSize);
  prefetch_value(operand.norm.weight, column % kHeadSize);
  prefetch_value(operand.norm.bias, column % kHeadSize);
  prefetch_value(operand.output.scales, 0);
}

// `tokens` is like TokenArrays, and `quad` as Head describes. The accumulators are used up.
template <class T, int kHeadSize, int kMmas, int kColumns, class Tokens, class Quad>
ROPEKIT_INLINE void finish_tile(const Arguments& arguments, const Tokens& tokens,
                                const ThreadTile<kMmas, kColumns>& tile, float* accumulators,
                                const Quad& quad) {
  static_assert(sizeof(T) == 2 && kHeadSize % 64 == 0 && kHeadSize <= 2 * Window::kMaxPairs &&
                kColumns % kHeadSize == 0);
  using Tile = ThreadTile<kMmas, kColumns>;
  using Head = epilogue::Head<T, kHeadSize, Tile::kRows, Quad>;
  constexpr int kPerMma = kColumns / 2;
  constexpr int kPerHead = kHeadSize / 2;

  // These loads wait together with the token's. A quad's rows are looked up side by side, one in
  // each lane.
  const typename Head::Frequencies frequencies(arguments.window, quad.lane, 0);
  const uint32_t own_row = tile.row(quad.lane % Tile::kRows);
  const bool exists = own_row < tile.row_count;
  const auto token = tokens.at(exists ? own_row : tile.row_count - 1);

  // Unrolled, this would be twice the code, which a short kernel runs once and cold.
  ROPEKIT_NO_UNROLL
  for (uint32_t step = 0; step < kColumns / kHeadSize; ++step) {
    const HeadPlace place = arguments.place_of(tile.first_column / kHeadSize + step);
    if (place.operand == kOperandCount) return;
    const Operand& operand = arguments.operands[place.operand];
    Head head(accumulators, kPerMma, place.index, quad);
    head.add(operand.bias);
    if (place.operand != kV) {
      bool rotates[Tile::kRows];
      head.share(token.rotates ? 1 : 0, rotates);
      head.normalize(operand.norm, rotates);
      head.rotate(
          arguments.window, frequencies, [&](uint32_t axis) { return token.position(axis); },
          rotates);
    }
    const int32_t row = operand.output.by_slot ? token.slot : static_cast<int32_t>(own_row);
    head.store(operand.output, exists ? row : -1);

    ROPEKIT_UNROLL
    for (int i = 0; i < kMmas * kPerMma; ++i) {
      if (i % kPerMma >= kPerHead) accumulators[i - kPerHead] = accumulators[i];
    }
  }
}

// All that the epilogue needs, for one head size. T is the 16-bit type of the data.
template <class T, int kHeadSize, class Tokens = TokenArrays>
struct Qkv {
  Arguments arguments;
  Tokens tokens;

  // Whether the arguments suit a product of this width.
  [[nodiscard]] ROPEKIT_INLINE bool fits(int64_t columns) const {
    int64_t heads = 0;
    for (const Operand& operand : arguments.operands) heads += operand.heads;
    return heads * kHeadSize == columns &&
           allows_window(kHeadSize, arguments.window.start, 2 * arguments.window.pairs);
  }

  ROPEKIT_INLINE void prefetch(const TileExtent& tile, uint32_t lane) const {
    prefetch_tile<T, kHeadSize>(arguments, tokens, tile, lane);
  }

  template <class Tile, class Quad>
  ROPEKIT_INLINE void operator()(const Tile& tile, float* accumulators, const Quad& quad) const {
    finish_tile<T, kHeadSize>(arguments, tokens, tile, accumulators, quad);
  }
};

}  // namespace ropekit::epilogue
