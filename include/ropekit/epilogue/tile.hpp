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
  static constexpr int kAccumulators = kRows * kColumns / 4;
  static_assert(kRows <= 4, "each lane of a quad looks up one of its rows");

  uint32_t first_row;
  uint32_t mma_stride;  // in rows
  uint32_t first_column;
  uint32_t row_count;  // of the product; a tile may reach past it

  [[nodiscard]] ROPEKIT_INLINE uint32_t row(uint32_t index) const {
    return first_row + index / 2 * mma_stride + index % 2 * 8;
  }
};

// `tokens` is like TokenArrays, and `quad` as Head describes. The accumulators are used up.
template <class T, int kHeadSize, int kMmas, int kColumns, class Tokens, class Quad>
ROPEKIT_INLINE void finish_tile(const Arguments& arguments, const Tokens& tokens,
                                const ThreadTile<kMmas, kColumns>& tile, float* accumulators,
                                const Quad& quad) {
  static_assert(sizeof(T) == 2 && kHeadSize % 64 == 0 && kHeadSize <= 2 * Window::kMaxPairs &&
                kColumns % kHeadSize == 0);
  using Tile = ThreadTile<kMmas, kColumns>;
  using Head = epilogue::Head<T, kHeadSize, Quad>;
  constexpr uint32_t kHeads = kColumns / kHeadSize;

  // A quad's rows are looked up side by side, one in each lane.
  const uint32_t own_row = tile.row(quad.lane % Tile::kRows);
  const bool exists = own_row < tile.row_count;
  const auto token = tokens.at(exists ? own_row : tile.row_count - 1);

  // Unrolled, this would be several times the code, which a short kernel runs once and cold.
  ROPEKIT_NO_UNROLL
  for (uint32_t step = 0; step < kMmas * kHeads; ++step) {
    uint32_t index = tile.first_column / kHeadSize + step % kHeads;
    uint32_t which = kQ;
    for (; which < kOperandCount && index >= arguments.operands[which].heads; ++which)
      index -= arguments.operands[which].heads;

    if (which < kOperandCount) {
      const Operand& operand = arguments.operands[which];
      const auto of_row = [&](int row, auto value) {
        return quad.read(value, step / kHeads * 2 + row);
      };
      Head head(accumulators, index, quad);
      head.add(operand.bias, {true, true});
      if (which != kV) {
        const int32_t own_rotates = token.rotates ? 1 : 0;
        const bool rotates[] = {of_row(0, own_rotates) != 0, of_row(1, own_rotates) != 0};
        head.normalize(operand.norm, rotates);
        head.rotate(
            arguments.window,
            [&](int row, uint32_t axis) { return of_row(row, token.position(axis)); }, rotates);
      }
      const int32_t place = !exists                  ? -1
                            : operand.output.by_slot ? token.slot
                                                     : static_cast<int32_t>(own_row);
      head.store(operand.output, {of_row(0, place), of_row(1, place)});
    }

    ROPEKIT_UNROLL
    for (int i = Head::kAccumulators; i < Tile::kAccumulators; ++i)
      accumulators[i - Head::kAccumulators] = accumulators[i];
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

  template <class Tile, class Quad>
  ROPEKIT_INLINE void operator()(const Tile& tile, float* accumulators, const Quad& quad) const {
    finish_tile<T, kHeadSize>(arguments, tokens, tile, accumulators, quad);
  }
};

}  // namespace ropekit::epilogue
