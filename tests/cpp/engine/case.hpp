// One call of the C ABI, as data.
#pragma once

#include <memory>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "engine/memory.hpp"

namespace ropekit::test {

enum class Entry { rotate, shift, tables, norm_backward };

// Where a layout keeps its dimensions. The channels come last.
struct Dims {
  int batch;  // -1 for thd
  int step;
  int head;

  static Dims of(int32_t layout) {
    if (layout == ROPEKIT_BSHD) return {0, 1, 2};
    if (layout == ROPEKIT_SBHD) return {1, 0, 2};
    if (layout == ROPEKIT_HTD) return {-1, 1, 0};
    return layout == ROPEKIT_BHSD ? Dims{0, 2, 1} : Dims{-1, 0, 1};
  }
  [[nodiscard]] bool packed() const { return batch < 0; }
  [[nodiscard]] int channel() const { return packed() ? 2 : 3; }
};

struct Arguments {
  Entry entry = Entry::rotate;
  std::shared_ptr<ropekit_rope> rope;  // null: the angles come from `tables`
  ropekit_tables tables{.struct_size = sizeof(ropekit_tables)};
  ropekit_call call{.struct_size = sizeof(ropekit_call)};
  ropekit_norm norm{.struct_size = sizeof(ropekit_norm)};     // used if has_norm()
  ropekit_store store{.struct_size = sizeof(ropekit_store)};  // used if it has k_cache
  ropekit_shift shift{.struct_size = sizeof(ropekit_shift)};
  ropekit_gradients gradients{.struct_size = sizeof(ropekit_gradients)};
  ropekit_tensor cos_out{};  // Entry::tables fills these from call.positions
  ropekit_tensor sin_out{};

  [[nodiscard]] bool has_norm() const {
    return given(norm.q_weight) || given(norm.k_weight) || norm.flags != 0;
  }
  // Those that are given, with their names.
  std::vector<std::pair<const char*, ropekit_tensor*>> tensors();
  // Turns offsets into addresses, and points `call` to this object's norm and store.
  void bind(void* base, void* stream);
  [[nodiscard]] ropekit_status invoke() const;
};

struct Case {
  Arguments arguments;
  Memory memory;

  // What the rope, or else the tables, stand for.
  ropekit_window window{};  // with its defaults filled in
  std::vector<double> frequencies;
  std::vector<int32_t> axes;
  double amplitude = 1;
  int64_t max_length = 0;  // of a sequence with those frequencies; 0 for any

  // A case that breaks a rule must be refused with this status, and with these words.
  ropekit_status refusal = ROPEKIT_OK;
  std::string refusal_words;

  // For cases that are written by hand: a row-major tensor of junk.
  ropekit_tensor add_dense(int32_t dtype, const Shape& shape, ropekit_device device);
};

std::ostream& operator<<(std::ostream& out, const Case& test);

// Large cases reach the CPU's threads, and the plans that fill a GPU.
enum class Size { small, large };

// The seed and the size fix the case. The device only labels its tensors and sizes its workspace.
Case random_case(uint64_t seed, Size size, ropekit_device device);

// Makes a valid case break one rule, if the one that it draws applies.
void break_a_rule(Case& test, Random& random);

}  // namespace ropekit::test
