// Which projections are refused, which are left to two steps, and how the others are planned.
#include <gtest/gtest.h>

#include <set>

#include "cuda/projection/plan.hpp"
#include "engine/running.hpp"
#include "ropekit/ropekit.hpp"

namespace ropekit::test {
namespace {

constexpr gpu::DeviceTraits kH100{.multiprocessors = 132, .is_hopper = true};

// A call that is only described. Its tensors lie far apart, at addresses that are never read.
struct Described {
  explicit Described(int64_t tokens = 1024, int64_t hidden = 1024, int64_t q_heads = 16,
                     int64_t head_size = 128)
      : settings{.head_dim = head_size},
        projection{.struct_size = sizeof projection,
                   .x = tensor({tokens, hidden}),
                   .weight = tensor({(q_heads + 16) * head_size, hidden}),
                   .q_heads = q_heads,
                   .k_heads = 8},
        norm{.struct_size = sizeof norm,
             .q_weight = tensor({head_size}),
             .k_weight = tensor({head_size}),
             .eps = 1e-6},
        store{.struct_size = sizeof store,
              .k_cache = tensor({4096, 16, 8, head_size}),
              .slots = tensor({tokens}, DType::int64),
              .v_cache = tensor({4096, 16, 8, head_size}),
              .k_scale = 1,
              .v_scale = 1},
        call{.struct_size = sizeof call,
             .q_out = tensor({tokens, q_heads, head_size}),
             .norm = &norm,
             .store = &store} {}

  Tensor tensor(Tensor::Sizes sizes, DType type = DType::bfloat16) {
    Tensor result(nullptr, type, sizes);
    set_offset(result, ++tensors << 36);
    return result;
  }

  [[nodiscard]] std::pair<ropekit_status, std::string> outcome() const {
    const ropekit_status status = ropekit_rope_project(Rope(settings).handle(), &projection, &call);
    return {status, ropekit_last_error()};
  }

  core::Projection validate(core::Job& job) const {
    const Rope rope(settings);
    return core::validate_projection(
        {nullptr, &rope.handle()->geometry, &rope.handle()->short_context}, projection, call, job);
  }

  [[nodiscard]] std::string unfused_form() const {
    core::Job job;
    const core::Projection product = validate(job);
    const char* reason = gpu::unfused_form(job.problem, product);
    return reason != nullptr ? reason : "";
  }

  // Nothing where two steps are faster.
  [[nodiscard]] std::optional<gpu::ProjectionPlan> plan() const {
    core::Job job;
    const core::Projection product = validate(job);
    const gpu::ProjectionPlan best = gpu::plan_projection(job.problem, kH100);
    if (!gpu::beats_two_steps(best, job.problem, product, kH100)) return {};
    return best;
  }

  int64_t tensors = 0;
  ropekit_rope_settings settings;
  ropekit_projection projection;
  ropekit_norm norm;
  ropekit_store store;
  ropekit_call call;
};

struct Change {
  const char* words;
  void (*make)(Described&);
};

void skew(ropekit_tensor& tensor) { set_offset(tensor, offset_of(tensor) + 2); }

TEST(Projection, OnTheCpuItIsNotFusedAndTouchesNothing) {
  const Described valid;
  EXPECT_EQ(valid.outcome(), std::pair(ROPEKIT_NOT_FUSED, std::string("x is not on a GPU")));
  EXPECT_FALSE(project(Rope(valid.settings), valid.projection, valid.call));
}

TEST(Projection, AskingNeedsNoResults) {
  Described asked;
  asked.call.q_out = {};
  EXPECT_NE(asked.outcome().second.find("q_out"), std::string::npos);
  asked.call.flags = ROPEKIT_VALIDATE_ONLY;
  EXPECT_EQ(asked.outcome().first, ROPEKIT_NOT_FUSED);
}

TEST(Projection, AnInvalidOneIsRefusedAndNotLeftToTwoSteps) {
  for (const auto& [words, make] : std::initializer_list<Change>{
           {"projection.struct_size", [](Described& d) { d.projection.struct_size = 8; }},
           {"no q, k or layout", [](Described& d) { d.call.q = d.call.q_out; }},
           {"no flag but", [](Described& d) { d.call.flags = ROPEKIT_ADJOINT; }},
           {"x must have shape", [](Described& d) { d.projection.x = d.tensor({1024}); }},
           {"heads must be", [](Described& d) { d.projection.k_heads = 0; }},
           {"weight must have shape [3968, 1024]", [](Described& d) { d.projection.q_heads = 15; }},
           {"weight must have the type",
            [](Described& d) { d.projection.weight.dtype = ROPEKIT_FLOAT16; }},
           {"weight must be on the same device",
            [](Described& d) { d.projection.weight.device = cuda_device(); }},
           {"bias must have shape", [](Described& d) { d.projection.bias = d.tensor({128}); }},
           {"q_out must have shape", [](Described& d) { d.call.q_out.shape[0] = 1000; }},
           {"must not be given",
            [](Described& d) {
              d.projection.v_out = d.tensor({1024, 8, 128});
            }},
           {"must have no v",
            [](Described& d) {
              d.store.v = d.tensor({1024, 8, 128});
            }},
           {"must have a v_cache", [](Described& d) { d.store.v_cache = {}; }},
           {"v_cache must have shape", [](Described& d) { d.store.v_cache.shape[2] = 4; }},
           {"overlap", [](Described& d) { d.call.q_out.data = d.projection.x.data; }},
           {"overlap", [](Described& d) { d.store.v_cache.data = d.projection.weight.data; }}}) {
    Described changed;
    make(changed);
    const auto [status, message] = changed.outcome();
    EXPECT_TRUE(status == ROPEKIT_INVALID_VALUE || status == ROPEKIT_INVALID_TYPE) << words;
    EXPECT_NE(message.find(words), std::string::npos) << message;
  }
}

TEST(Projection, EachFormThatTheKernelLacksIsNamed) {
  EXPECT_EQ(Described().unfused_form(), "");
  EXPECT_NE(Described(1024, 1024, 16, 96).unfused_form().find("head size"), std::string::npos);
  EXPECT_NE(Described(1024, 1020).unfused_form().find("tokens of x"), std::string::npos);
  for (const auto& [words, make] : std::initializer_list<Change>{
           {"bfloat16 or float16",
            [](Described& d) {
              d.projection.x.dtype = d.projection.weight.dtype = ROPEKIT_FLOAT32;
            }},
           {"quarter", [](Described& d) { d.settings.window.rotary_dim = 48; }},
           {"quarter",
            [](Described& d) { d.settings.window = {.rotary_dim = 64, .rotary_offset = 8}; }},
           {"interleaved_to_half",
            [](Described& d) { d.settings.window.pairing = ROPEKIT_INTERLEAVED_TO_HALF; }},
           {"blocks", [](Described& d) { d.settings.window.blocks = 2; }},
           {"integers", [](Described& d) { d.call.positions = d.tensor({1024}, DType::float32); }},
           {"follows", [](Described& d) { d.norm.flags = ROPEKIT_NORM_AFTER; }},
           {"rounds", [](Described& d) { d.norm.flags = ROPEKIT_NORM_ROUND_BETWEEN; }},
           {"each head", [](Described& d) { d.norm.over = ROPEKIT_OVER_HEADS; }},
           {"norm's weight", [](Described& d) { d.norm.k_weight.strides[0] = 2; }},
           {"norm's weight", [](Described& d) { d.norm.k_weight.dtype = ROPEKIT_FLOAT16; }},
           {"a cache", [](Described& d) { d.store.v_cache.dtype = ROPEKIT_FLOAT16; }},
           {"a cache", [](Described& d) { skew(d.store.k_cache); }},
           {"scales", [](Described& d) { d.store.v_scales = d.tensor({8}, DType::float64); }},
           {"tokens of x", [](Described& d) { skew(d.projection.x); }},
           {"tokens of x", [](Described& d) { d.projection.x.strides[0] = 0; }},
           {"rows of weight", [](Described& d) { skew(d.projection.weight); }},
           {"bias", [](Described& d) { skew(d.projection.bias = d.tensor({4096})); }}}) {
    Described changed;
    make(changed);
    EXPECT_NE(changed.unfused_form().find(words), std::string::npos) << words;
  }
}

TEST(Projection, SequencesMustFollowEachOtherInX) {
  for (const int64_t gap : {0, 8}) {
    Described batch;
    batch.projection.x = batch.tensor({4, 256, 1024});
    batch.projection.x.strides[0] += gap;
    batch.store.slots = batch.tensor({4, 256}, DType::int64);
    batch.call.q_out = batch.tensor({4, 256, 16, 128});
    EXPECT_EQ(batch.unfused_form().empty(), gap == 0);
  }
}

TEST(ProjectionPlan, EveryTileIsTakenOnce) {
  for (uint32_t rows = 1; rows < 10; ++rows) {
    for (uint32_t columns = 1; columns < 14; ++columns) {
      for (uint32_t width = 1; width <= columns; ++width) {
        const gpu::TileOrder order = gpu::TileOrder::of(rows, columns, width);
        std::set<std::pair<uint32_t, uint32_t>> taken;
        for (uint32_t index = 0; index < order.count; ++index) {
          const auto [row, column] = order.at(index);
          ASSERT_TRUE(row < rows && column < columns && taken.emplace(row, column).second);
        }
        ASSERT_EQ(taken.size(), rows * columns);
      }
    }
  }
}

TEST(ProjectionPlan, APrefillIsFusedAndFillsTheGpuButADecodeStepIsNot) {
  for (const int64_t head_size : {64, 128, 256}) {
    for (const int64_t hidden : {1024, 2048, head_size == 256 ? 1536 : 4096}) {
      EXPECT_FALSE(Described(8, hidden, 32, head_size).plan());
      const gpu::ProjectionPlan plan =
          Described(8192, hidden, 32, head_size).plan().value_or(gpu::ProjectionPlan{});
      EXPECT_EQ(plan.clusters, 66U) << head_size << ' ' << hidden;
      EXPECT_TRUE(plan.tile.columns == head_size || plan.tile.columns == 2 * head_size);
    }
  }
}

TEST(ProjectionPlan, APromptOfFourWavesIsFused) { EXPECT_TRUE(Described(2048, 1024, 16).plan()); }

// Each of these was measured to lose, but for the last, where no main loop hides the epilogue.
TEST(ProjectionPlan, FewWavesAnEmptyLastWaveOrAShortMainLoopTakeTwoSteps) {
  EXPECT_FALSE(Described(512, 1024, 16).plan());
  EXPECT_FALSE(Described(1100, 4096, 32).plan());
  EXPECT_FALSE(Described(2048, 2048, 4, 256).plan());
  EXPECT_FALSE(Described(8192, 256, 16).plan());
}

TEST(ProjectionPlan, AMainLoopThatWasMeasuredToLoseToCublasTakesTwoSteps) {
  EXPECT_FALSE(Described(8192, 5120, 40).plan());
  EXPECT_FALSE(Described(8192, 2560, 8, 256).plan());
}

}  // namespace
}  // namespace ropekit::test
