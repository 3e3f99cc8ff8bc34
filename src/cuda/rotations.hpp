// The two ways in which a thread gets the rotations of its pairs: from the block, through shared
// memory, or by itself.
#pragma once

#include "core/angles.hpp"
#include "cuda/fragment_io.hpp"

namespace ropekit::gpu {

// Calls body(Entry{}) for the type of the tables, beside data of type T.
template <class T, class Path, class Body>
ROPEKIT_INLINE void with_table_type(int32_t dtype, const Body& body) {
  if constexpr (Path::allows(kGenericLayout)) {
    core::with_data_type(dtype, body);
  } else if constexpr (sizeof(T) == sizeof(float)) {
    body(float{});
  } else {
    core::with_type<T, float>(dtype, body);
  }
}

// The rows of a block all rotate the same pairs of a token. So they divide the work of finding
// those rotations: the first kWidth rows find one pair of each fragment, and leave it in shared
// memory.
template <class T, int kWidth, class Path, class Call>
class SharedRotations {
 public:
  using Real = device::Real<T>;
  using Rotation = device::Rotation<Real>;

  ROPEKIT_INLINE SharedRotations(const Call& call, const ThreadContext& context)
      : call_(call),
        context_(context),
        is_own_(Path::uses(call.problem, kUnsharedRotations)),
        entry_(context.shared_at<Entry>(
            0)[(is_own_ ? context.thread.z * context.block_size.y + context.thread.y
                        : context.thread.z) *
                   context.block_size.x +
               context.thread.x]) {}

  // ---- Before the barrier ----

  [[nodiscard]] ROPEKIT_INLINE bool computes_rotations() const { return first_pair() < kWidth; }

  // The first frequency that the thread needs. It reads only parameters, so it need not wait for
  // earlier kernels.
  [[nodiscard]] ROPEKIT_INLINE uint64_t load_frequency(const ThreadWork& work) const {
    return frequency_of(work, first_pair());
  }

  // A pair's axis is itself loaded, so the load of its position would be a second trip to memory.
  ROPEKIT_INLINE void prefetch_other_axes(core::Token token) const {
    const auto& positions = call_.problem.positions;
    if (!core::unlikely(uses(kAxes)) || uses(kCuSeqlens)) return;
    const auto axis = static_cast<int32_t>(context_.thread.x + 1);
    if (axis < positions.axis_count) prefetch(positions.given.at(token, axis));
  }

  // Only where it takes no load to know the rows.
  ROPEKIT_INLINE void prefetch_table_rows(const ThreadWork& work, core::Token token) const {
    if (!uses(kTables) || uses(kPositions | kOffsets | kCuSeqlens)) return;
    if (context_.thread.y != 0 || !has_pairs(work)) return;
    const core::TokenInfo info = core::lookup<core::FastPath<0>>(call_.problem).locate(token);
    const core::TableCell cell =
        core::table_cell<Path>(call_.problem, info, 0, fragment(work) * kWidth);
    const uint32_t bytes =
        call_.problem.tables[0].cos.dtype == ROPEKIT_FLOAT32 ? sizeof(float) : sizeof(T);
    for (const uint32_t column : {cell.column, cell.column + call_.problem.columns.partner_step}) {
      prefetch_to_l2(cell.cos_row + column * bytes);
      prefetch_to_l2(cell.sin_row + column * bytes);
    }
  }

  ROPEKIT_INLINE void find(const ThreadWork& work, const core::TokenInfo& info,
                           uint64_t frequency) const {
    uint32_t pair = first_pair();
    if (pair == 0) entry_.action = info.action;
    if (core::unlikely(info.action != core::TokenAction::rotate) || !has_pairs(work)) return;
    ROPEKIT_NO_UNROLL
    while (true) {
      const uint32_t in_window = fragment(work) * kWidth + pair;
      entry_.pairs[pair] = Stored::of(uses(kTables) ? from_tables(info, work.first_head, in_window)
                                                    : from_frequency(info, in_window, frequency));
      pair += is_own_ ? 1 : context_.block_size.y;
      if (pair >= kWidth) return;
      frequency = frequency_of(work, pair);
    }
  }

  // ---- After it ----

  [[nodiscard]] ROPEKIT_INLINE core::TokenAction action() const { return entry_.action; }

  ROPEKIT_INLINE Rotation operator()(int pair) const {
    const Stored stored = entry_.pairs[pair];
    return stored.rotation();
  }

  // Keeping the rotations for the thread's next head would cost more registers than there are.
  ROPEKIT_INLINE static void prevent_register_caching() {
#if defined(__CUDA_ARCH__)
    if (Path::allows(kTables | kNorm)) asm volatile("" ::: "memory");
#endif
  }

 private:
  struct alignas(device::kMaxAccessBytes) Matrix {
    Rotation value;
    ROPEKIT_INLINE static Matrix of(const Rotation& rotation) { return {rotation}; }
    [[nodiscard]] ROPEKIT_INLINE Rotation rotation() const { return value; }
  };
  // Without tables, a cosine and a sine say it all.
  struct alignas(2 * sizeof(Real)) Angle {
    device::CosSin<Real> value;
    ROPEKIT_INLINE static Angle of(const Rotation& rotation) {
      return {{rotation.y_from_y, rotation.y_from_x}};
    }
    [[nodiscard]] ROPEKIT_INLINE Rotation rotation() const { return device::rotation_by(value); }
  };
  using Stored = std::conditional_t<Path::allows(kTables), Matrix, Angle>;

  // The action also pads it to an odd number of 16-byte words, which spreads a warp over the banks.
  struct alignas(device::kMaxAccessBytes) Entry {
    Stored pairs[kWidth];
    core::TokenAction action;
  };

  [[nodiscard]] ROPEKIT_INLINE bool uses(core::Features any) const {
    return Path::uses(call_.problem, any);
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t first_pair() const {
    return is_own_ ? 0 : context_.thread.y;
  }
  [[nodiscard]] ROPEKIT_INLINE uint32_t fragment(const ThreadWork& work) const {
    return is_own_ ? work.fragment : context_.thread.x;
  }

  [[nodiscard]] ROPEKIT_INLINE bool has_pairs(const ThreadWork& work) const {
    if (is_own_) return work.rotates && work.heads > 0;
    return !Path::allows(kNorm | kSegments) ||
           context_.thread.x * kWidth < call_.problem.window.pairs;
  }

  [[nodiscard]] ROPEKIT_INLINE uint64_t frequency_of(const ThreadWork& work, uint32_t pair) const {
    if (uses(kTables) || !has_pairs(work)) return 0;
    return load_parameter_by_lane(&call_.frequencies.words[fragment(work) * kWidth + pair]);
  }

  [[nodiscard]] ROPEKIT_INLINE Rotation from_frequency(const core::TokenInfo& info, uint32_t pair,
                                                       uint64_t frequency) const {
    const auto& all = call_.frequencies;
    const uint32_t axis =
        core::unlikely(uses(kAxes))
            ? all.axis_in(load_parameter_by_lane(&all.axes[pair / all.kAxesPerWord]), pair)
            : 0;
    return device::rotation_by(core::cos_sin_of<Path, Real>(call_.problem, info, axis, frequency));
  }

  [[nodiscard]] ROPEKIT_INLINE Rotation from_tables(const core::TokenInfo& info, uint32_t head,
                                                    uint32_t pair) const {
    const core::TableCell cell = core::table_cell<Path>(call_.problem, info, head, pair);
    const auto& table = call_.problem.tables[cell.axis];
    const uint32_t partner_step = call_.problem.columns.partner_step;
    device::CosSin<Real> of_x;
    device::CosSin<Real> of_y;
    if constexpr (Path::allows(kAngleTables)) {
      if (core::unlikely(uses(kAngleTables))) {
        const auto at = [&](uint32_t column) {
          return device::cos_sin_of_angle<Real>(
              core::read_real<double>(cell.cos_row + column * table.cos.channel, table.cos.dtype));
        };
        of_x = at(cell.column);
        return core::table_rotation<Path>(
            call_.problem, of_x, partner_step == 0 ? of_x : at(cell.column + partner_step));
      }
    }
    with_table_type<T, Path>(table.cos.dtype, [&]<class Value>(Value) {
      const auto at = [&](const char* row, const auto& view, uint32_t column) {
        const char* address =
            core::in_global_memory(row + column * view.template channel_stride<Value>());
        return static_cast<Real>(device::widen(*reinterpret_cast<const Value*>(address)));
      };
      of_x = {at(cell.cos_row, table.cos, cell.column), at(cell.sin_row, table.sin, cell.column)};
      of_y = {at(cell.cos_row, table.cos, cell.column + partner_step),
              at(cell.sin_row, table.sin, cell.column + partner_step)};
    });
    return core::table_rotation<Path>(call_.problem, of_x, of_y);
  }

  const Call& call_;
  const ThreadContext& context_;
  bool is_own_;
  Entry& entry_;
};

// Each thread finds all of its own rotations, in registers. That repeats work, but needs no
// barrier.
template <class T, int kWidth, int kHeads, class Path>
class RegisterRotations {
 public:
  using Rotation = device::Rotation<float>;

  // It reads only parameters, so it need not wait for earlier kernels.
  template <class Call>
  ROPEKIT_INLINE void load_frequencies(const Call& call, uint32_t fragment) {
    if constexpr (!kHasTables) {
      const auto& all = call.frequencies;
      frequencies_ = load_parameter_by_lane(reinterpret_cast<const Words*>(all.words) + fragment);
      // From constant memory, which is faster: the positions' addresses depend on the axes.
      if (Path::uses(call.problem, kAxes))
        axes_ = all.axes[fragment * kWidth / all.kAxesPerWord] >>
                (fragment * kWidth % all.kAxesPerWord * all.kAxisBits);
    }
  }

  template <class Problem>
  ROPEKIT_INLINE void load_axis_positions(const Problem& problem, const core::TokenInfo& info) {
    if (!Path::uses(problem, kAxes)) return;
    ROPEKIT_UNROLL
    for (int pair = 0; pair < kWidth; ++pair) {
      positions_[pair] = problem.positions.given.load_index(
          info.token, core::EncodedFrequencies<core::kMaxPairs>::axis_in(axes_, pair));
    }
  }

  // The token must be one that is rotated.
  template <class Problem>
  ROPEKIT_INLINE void find(const Problem& problem, const ThreadWork& work,
                           const core::TokenInfo& info) {
    if constexpr (kHasTables) {
      with_table_type<T, Path>(problem.tables[0].cos.dtype, [&]<class Value>(Value) {
        ROPEKIT_UNROLL
        for (int head = 0; head < kTableHeads; ++head) {
          // A head that is absent reads the row of the one before, and needs no branch.
          from_tables<Value>(problem, work.fragment,
                             work.first_head + core::min(head, work.heads - 1), info,
                             rotations_[head]);
        }
      });
    } else {
      int64_t at[kWidth];
      ROPEKIT_UNROLL
      for (int64_t& position : at) position = info.position;
      if (Path::uses(problem, kAxes)) {
        ROPEKIT_UNROLL
        for (int pair = 0; pair < kWidth; ++pair)
          at[pair] = core::lookup<Path>(problem).position_from(info, positions_[pair], 0);
      }
      ROPEKIT_UNROLL
      for (int pair = 0; pair < kWidth; ++pair) {
        const auto angle =
            core::cos_sin_from_turns<Path>(problem, at[pair], frequencies_.words[pair]);
        rotations_[0][pair] = device::rotation_by(angle);
        compute_now(angle.cos, angle.sin);  // and not behind a branch that waits for the slot
      }
    }
  }

  [[nodiscard]] ROPEKIT_INLINE auto of_head(int head) const {
    return [this, head](int pair) { return rotations_[kTableHeads > 1 ? head : 0][pair]; };
  }

 private:
  static constexpr bool kHasTables = Path::needs(kTables);
  static constexpr int kTableHeads = Path::allows(kTablesPerHead) ? kHeads : 1;
  struct alignas(device::kMaxAccessBytes) Words {
    uint64_t words[kWidth];
  };

  // A table with a value for each channel is laid out like the data. With one for each pair, both
  // Vecs are the same one.
  template <class Value, class Problem>
  ROPEKIT_INLINE static void from_tables(const Problem& problem, uint32_t fragment, uint32_t head,
                                         const core::TokenInfo& info,
                                         Rotation (&rotations)[kWidth]) {
    const core::TableCell cell = core::table_cell<Path>(problem, info, head, fragment * kWidth);
    const bool interleaved = Path::needs(kReadsInterleaved) && problem.columns.pair_step == 2;
    const Channels columns{cell.column, interleaved ? kWidth : problem.columns.partner_step, true};
    float cos[2 * kWidth];
    float sin[2 * kWidth];
    using Address = FragmentAddress<Value, kWidth, Path>;
    Address::in(const_cast<char*>(cell.cos_row), sizeof(Value), columns).load().unpack(cos);
    Address::in(const_cast<char*>(cell.sin_row), sizeof(Value), columns).load().unpack(sin);
    const device::Pairing pairing =
        interleaved ? device::Pairing::interleaved : device::Pairing::half;
    ROPEKIT_UNROLL
    for (int pair = 0; pair < kWidth; ++pair) {
      const auto [cos_x, cos_y] = device::pair_of(cos, pairing, pair);
      const auto [sin_x, sin_y] = device::pair_of(sin, pairing, pair);
      rotations[pair] = core::table_rotation<Path, float>(problem, {cos_x, sin_x}, {cos_y, sin_y});
    }
  }

  Words frequencies_;
  uint32_t axes_;
  core::RawIndex positions_[kWidth];
  Rotation rotations_[kTableHeads][kWidth];
};

}  // namespace ropekit::gpu
