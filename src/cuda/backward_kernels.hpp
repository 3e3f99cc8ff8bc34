// The backward pass of a norm and a rotation. One pass over the data gives the inputs' gradients
// and leaves partial sums of the weights' in the workspace. A second, small kernel adds those up.
#pragma once

#include "cuda/norm.hpp"
#include "cuda/turning.hpp"

namespace ropekit::cuda {

struct BackwardParameters : Parameters {
  core::NormBackward backward;
};

template <class Real>
struct SlopeSums {
  Real terms[2];  // of the inputs' squares, and NormSlope's alignment

  ROPEKIT_INLINE void operator+=(const SlopeSums& other) {
    terms[0] += other.terms[0];
    terms[1] += other.terms[1];
  }
};

template <class T, int kWidth, class Kind>
struct NormBackwardKernel {
  using Parameters = BackwardParameters;
  using Real = core::RealFor<T>;
  using Call = CallView<T, Kind, Parameters>;
  using Data = Share<T, kWidth>;
  using Sum = SlopeSums<Real>;
  static constexpr uint32_t kMostThreads = kBackwardThreads;
  static constexpr uint32_t kLeastBlocks = kBackwardBlocks;

  struct Registers {
    Seat seat;
    bool live;
    Data input;
    Data result_grad;
    Real norm_grad[2 * kWidth];  // result_grad, turned back
    Real weight_grad[2 * kWidth];
    Sum sum;    // of its own values, over the steps so far
    Sum total;  // of its row
  };

  // A block that holds a whole root sums and writes in one visit, and keeps its weight gradients in
  // registers throughout. Any other makes two rounds of its steps, and adds them to the workspace.
  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& parameters, Block& block) {
    const Call call(parameters);
    const Tiling& tiling = call.tiling;
    const bool stepping = tiling.unit_steps * tiling.row_steps > 1;
    const bool root_spans_rows = block_is_across_heads(call, block.index());
    block.last_phase([&](const Where& where, Registers& own) {
      block.wait_for_earlier_kernels();
      block.let_later_kernels_start();
      check_boundaries(call, where);
      Step step;
      do {
        own.seat = find_seat<kWidth>(call, where, step);
        flush_weight_grad(call, where, own, Flush::clear);
      } while (step.advance(tiling));
    });

    const uint32_t stride = block.grid_size().x * block.size().z;
    for (uint32_t first = block.index().x * block.size().z; first < call.problem.tokens.count;
         first += stride) {
      Walk walk{.summing = true, .writing = !stepping};
      do {
        visit(call, block, first, walk, stepping);
      } while (stepping && walk.advance(tiling, root_spans_rows));
    }
    if (stepping) return;
    block.last_phase([&](const Where& where, Registers& own) {
      flush_weight_grad(call, where, own, Flush::add);
    });
  }

 private:
  enum class Flush { clear, add };

  // The order of visits: each root's steps to sum, and then the same steps to write.
  struct Walk {
    Step root;  // its first step
    Step step;
    bool summing;
    bool writing;

    // Returns false after the last visit.
    ROPEKIT_INLINE bool advance(const Tiling& tiling, bool root_spans_rows) {
      const bool more = step.advance(tiling);
      if (more && (root_spans_rows || step.unit != 0)) return true;
      if (summing) step = root;
      const bool goes_on = summing || more;
      *this = {step, step, writing, summing};
      return goes_on;
    }
    [[nodiscard]] ROPEKIT_INLINE bool starts_root() const {
      return step.unit == 0 && step.row == root.row;
    }
  };

  template <class Block>
  ROPEKIT_INLINE static void visit(const Call& call, Block& block, uint32_t first, const Walk& walk,
                                   bool stepping) {
    block.phase([&](const Where& where, Registers& own) {
      if (stepping) own.seat = find_seat<kWidth>(call, where, walk.step);
      load(call, first + where.thread.z, own);
      const uint32_t number = first + where.thread.z;
      if (where.thread.y < kWidth && number < call.problem.tokens.count) {
        PairFinder<kWidth, Call>(call, where, own.seat.unit).share(number);
      }
    });
    block.last_phase([&](const Where& where, Registers& own) {
      turn_back(call, where, first + where.thread.z, own);
      if (!walk.summing) return;
      if (walk.starts_root()) own.sum = {};
      if (own.live) add_sums(call, own);
      own.total = own.sum;
    });
    if (walk.summing) block.template add_along_x<2>([](Registers& own) { return own.total.terms; });
    // This barrier also keeps the next visit from replacing coefficients that are still being read.
    block.phase([&](const Where& where, Registers& own) {
      if (call.tiling.sums_across_heads && walk.summing) {
        RowSums<Sum>(call.tiling, where).post(own.total);
      }
    });
    if (!walk.writing) return;
    block.last_phase([&](const Where& where, Registers& own) {
      if (own.live) write_grads(call, where, first + where.thread.z, own);
      if (stepping) flush_weight_grad(call, where, own, Flush::add);
    });
  }

  ROPEKIT_INLINE static void load(const Call& call, uint32_t number, Registers& own) {
    const Seat& seat = own.seat;
    own.live = seat.heads > 0 && number < call.problem.tokens.count;
    if (!own.live) return;
    const core::Token token = call.problem.tokens.at(number);
    const core::Heads grad = call.operand(seat.operand).in;
    const core::Heads input = Call::see(call.raw.backward.operands[seat.operand].input);
    own.result_grad = Data::load(grad.row<T>(token, seat.first_head), grad.channel, seat.in);
    own.input = Data::load(input.row<T>(token, seat.first_head), input.channel, seat.out);
  }

  ROPEKIT_INLINE static void turn_back(const Call& call, const Where& where, uint32_t number,
                                       Registers& own) {
    if (!own.live) return;
    const Seat& seat = own.seat;
    if (core::rarely(SharedUnit<kWidth, Call>::of(where).fate != core::Fate::rotate)) {
      const core::Heads out = call.operand(seat.operand).out;
      own.result_grad.store(out.row<T>(call.problem.tokens.at(number), seat.first_head),
                            out.channel, seat.in);
      own.live = false;
      return;
    }
    own.result_grad.unpack(own.norm_grad);
    if (seat.turns) turn_by_shared<T>(call, where, own.norm_grad);
  }

  ROPEKIT_INLINE static void find_weights(const Call& call, const Seat& seat,
                                          Real (&weights)[2 * kWidth]) {
    const core::Norm& norm = call.norm(seat.operand);
    load_weights<kWidth>(norm, seat.first_head, seat.out, weights);
    ROPEKIT_UNROLL
    for (Real& weight : weights) weight += static_cast<Real>(norm.weight_offset);
  }

  ROPEKIT_INLINE static void add_sums(const Call& call, Registers& own) {
    auto& [squares, alignment] = own.sum.terms;
    Real inputs[2 * kWidth];
    Real weights[2 * kWidth];
    own.input.unpack(inputs);
    find_weights(call, own.seat, weights);
    ROPEKIT_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) {
      squares = std::fma(inputs[i], inputs[i], squares);
      alignment = std::fma(own.norm_grad[i] * weights[i], inputs[i], alignment);
    }
  }

  ROPEKIT_INLINE static void write_grads(const Call& call, const Where& where, uint32_t number,
                                         Registers& own) {
    const Seat& seat = own.seat;
    const core::Norm& norm = call.norm(seat.operand);
    const Sum total = norm.across_heads ? RowSums<Sum>(call.tiling, where).total() : own.total;
    const auto slope = core::NormSlope<Real>::of(norm, total.terms[0], total.terms[1]);
    Real values[2 * kWidth];
    Real weights[2 * kWidth];
    own.input.unpack(values);
    find_weights(call, seat, weights);
    ROPEKIT_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) {
      own.weight_grad[i] += slope.weight_grad(values[i], own.norm_grad[i]);
      values[i] = slope.input_grad(values[i], own.norm_grad[i], weights[i]);
    }
    const core::Heads out = call.operand(seat.operand).out;
    Data::pack(values).store(out.row<T>(call.problem.tokens.at(number), seat.first_head),
                             out.channel, seat.out);
  }

  // No other thread touches these columns of this row, so the sum needs no atomics.
  ROPEKIT_INLINE static void flush_weight_grad(const Call& call, const Where& where, Registers& own,
                                               Flush flush) {
    const Seat& seat = own.seat;
    if (seat.heads > 0) {
      const core::NormBackward& backward = call.raw.backward;
      const uint32_t row = where.block.x * where.block_size.z + where.thread.z;
      Real* columns = static_cast<Real*>(backward.workspace) + row * backward.workspace_columns +
                      backward.operands[seat.operand].first_column +
                      int64_t{seat.first_head} * call.operand(seat.operand).head_size;
      Real sums[2 * kWidth] = {};
      if (flush == Flush::add) {
        Share<Real, kWidth>::load(columns, 1, seat.out).unpack(sums);
        ROPEKIT_UNROLL
        for (int i = 0; i < 2 * kWidth; ++i) sums[i] += own.weight_grad[i];
      }
      Share<Real, kWidth>::pack(sums).store(columns, 1, seat.out);
    }
    ROPEKIT_UNROLL
    for (Real& sum : own.weight_grad) sum = 0;
  }
};

struct WeightSumParameters {
  core::NormBackward backward;  // workspace_rows counts only the rows that were written
  struct {
    uint32_t head_size;
    uint32_t summed_heads;  // under one weight
    int64_t weights;
  } operands[2];
};

// blockIdx.y is the operand. A block owns one memory sector's worth of weights, and its threads
// along y divide the rows and heads.
template <class Real>
struct WeightSumKernel {
  using Parameters = WeightSumParameters;
  static constexpr uint32_t kColumns = 8;
  static constexpr uint32_t kLanes = 128;
  static constexpr uint32_t kMostThreads = kColumns * kLanes;
  static constexpr uint32_t kLeastBlocks = 1;
  static constexpr uint32_t kFanIn = 16;

  struct Registers {};

  template <class Block>
  ROPEKIT_INLINE static void run(const Parameters& call, Block& block) {
    const auto& operand = call.operands[block.index().y];
    const auto& target = call.backward.operands[block.index().y];
    const int64_t first_weight = int64_t{block.index().x} * kColumns;
    if (target.weight_grad == nullptr || first_weight >= operand.weights) return;
    const auto partial = [](const Where& where, uint32_t lane) -> Real& {
      return where.shared_at<Real>(0)[lane * kColumns + where.thread.x];
    };
    const auto gather = [&](const Where& where, uint32_t count, uint32_t stride) {
      Real sum = 0;
      for (uint32_t i = 0; i < count; ++i) sum += partial(where, where.thread.y + i * stride);
      return sum;
    };

    block.phase([&](const Where& where, Registers&) {
      block.wait_for_earlier_kernels();
      const int64_t weight = first_weight + where.thread.x;
      partial(where, where.thread.y) =
          weight < operand.weights ? sum_terms(call, where.block.y, weight, where.thread.y) : 0;
    });
    block.phase([&](const Where& where, Registers&) {
      if (where.thread.y >= kLanes / kFanIn) return;
      partial(where, where.thread.y) = gather(where, kFanIn, kLanes / kFanIn);
    });
    block.last_phase([&](const Where& where, Registers&) {
      const int64_t weight = first_weight + where.thread.x;
      if (where.thread.y != 0 || weight >= operand.weights) return;
      target.write_weight_grad(weight, operand.head_size, gather(where, kLanes / kFanIn, 1));
    });
  }

 private:
  ROPEKIT_INLINE static Real sum_terms(const Parameters& call, uint32_t index, int64_t weight,
                                       uint32_t lane) {
    constexpr uint32_t kLoadsInFlight = 8;
    const core::NormBackward& backward = call.backward;
    const auto& operand = call.operands[index];
    const Real* column = static_cast<const Real*>(backward.workspace) +
                         backward.operands[index].first_column + weight;
    const uint32_t heads = operand.summed_heads;
    const uint32_t terms = backward.workspace_rows * heads;
    Real sum = 0;
    for (uint32_t first = lane; first < terms; first += kLanes * kLoadsInFlight) {
      Real values[kLoadsInFlight];
      ROPEKIT_UNROLL
      for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t term = first + i * kLanes;
        values[i] = term < terms ? column[term / heads * backward.workspace_columns +
                                          int64_t{term % heads} * operand.head_size]
                                 : 0;
      }
      ROPEKIT_UNROLL
      for (const Real value : values) sum += value;
    }
    return sum;
  }
};

}  // namespace ropekit::cuda
