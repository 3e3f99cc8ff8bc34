#include "ropekit/compat/ascend.hpp"

#include <bit>

#include "compat/reference.hpp"
#include "ropekit/compat/aiter.hpp"

namespace {

using namespace ropekit::compat::ascend;
using namespace support;

constexpr int64_t kBatch = 2, kSeq = 3, kQueryHeads = 4, kKeyHeads = 2, kHead = 32;

// Dense memory in one of the four layouts.
struct Heads {
  Heads(Stream stream, int64_t in_layout, int64_t b, int64_t h, int64_t d)
      : layout(in_layout),
        batch(b),
        heads(h),
        width(d),
        values(random_floats(b * kSeq * h * d)),
        buffer(stream, values) {
    view = layout == 1   ? buffer.view(DType::float32, {b, kSeq, h, d})
           : layout == 2 ? buffer.view(DType::float32, {kSeq, b, h, d})
           : layout == 3 ? buffer.view(DType::float32, {b, h, kSeq, d})
                         : buffer.view(DType::float32, {b * kSeq, h, d});
  }

  float* at(int64_t b, int64_t s, int64_t h) {
    b %= batch;
    return &values[width * (layout == 2   ? (s * batch + b) * heads + h
                            : layout == 3 ? (b * heads + h) * kSeq + s
                                          : (b * kSeq + s) * heads + h)];
  }

  // Rotates `values`, which leaves the buffer for the code under test.
  void rotate(Heads& cos, Heads& sin, std::string_view mode) {
    const Turn turn{mode == "quarter" ? cos.width / 2 : cos.width, mode == "interleave"};
    for (int64_t i = 0; i < batch * kSeq * heads; ++i) {
      const int64_t b = i / heads / kSeq;
      const int64_t s = i / heads % kSeq;
      for (int64_t first = 0; first < cos.width; first += turn.width) {
        turn(at(b, s, i % heads) + first, cos.at(b, s, 0) + first, sin.at(b, s, 0) + first);
      }
    }
  }

  int64_t layout, batch, heads, width;
  Floats values;
  Buffer<float> buffer;
  Tensor view;
};

struct Operands {
  Stream stream;
  int64_t layout = 1;
  int64_t table_batch = kBatch;
  int64_t width = kHead;
  Heads q{stream, layout, kBatch, kQueryHeads, kHead};
  Heads k{stream, layout, kBatch, kKeyHeads, kHead};
  Heads cos{stream, layout, table_batch, 1, width};
  Heads sin{stream, layout, table_batch, 1, width};
  uint64_t bytes = 99;
  aclOpExecutor* executor = nullptr;

  aclnnStatus plan(const char* mode) {
    return aclnnApplyRotaryPosEmbV2GetWorkspaceSize(&q.view, &k.view, &cos.view, &sin.view, layout,
                                                    mode, &bytes, &executor);
  }

  void expect_untouched() {
    EXPECT_EQ(q.buffer.read(), q.values);
    EXPECT_EQ(k.buffer.read(), k.values);
  }

  void expect_rotated(const char* mode) {
    for (Heads* x : {&q, &k}) {
      x->rotate(cos, sin, mode);
      EXPECT_TRUE(close(x->buffer.read(), x->values)) << "layout " << layout << ", " << mode;
    }
  }
};

ROPEKIT_TEST_ON_EACH_DEVICE(Ascend);

TEST_P(Ascend, APlanWritesNothingAndThenRunsInEachLayoutAndMode) {
  for (const char* mode : {"half", "interleave", "quarter"}) {
    for (int i = 0; i < 16; ++i) {
      const int64_t layout = 1 + i % 4;
      Operands o{stream, layout, (i & 4) != 0 && layout != 4 ? 1 : kBatch, i < 8 ? kHead : 16};
      ASSERT_EQ(o.plan(mode), 0) << aclGetRecentErrMsg();
      EXPECT_EQ(o.bytes, 0U);
      o.expect_untouched();
      o.q.view = o.cos.view = Tensor();  // the executor has its own copies
      ASSERT_EQ(aclnnApplyRotaryPosEmbV2(nullptr, 0, o.executor, stream), 0);
      o.expect_rotated(mode);
    }
  }
}

TEST_P(Ascend, TheFirstVersionPairsHalves) {
  Operands o{stream, 2};
  ASSERT_EQ(aclnnApplyRotaryPosEmbGetWorkspaceSize(&o.q.view, &o.k.view, &o.cos.view, &o.sin.view,
                                                   2, &o.bytes, &o.executor),
            0);
  ASSERT_EQ(aclnnApplyRotaryPosEmb(nullptr, o.bytes, o.executor, stream), 0);
  o.expect_rotated("half");
}

TEST(AscendTensor, TakesItsShapeAndStridesFromVectors) {
  using Sizes = std::vector<int64_t>;
  const Sizes shape{2, 3};
  const Floats x{1, 2, 3, 4, 5, 6};
  Floats out(6);
  const Tensor input(x.data(), DType::float32, shape);
  muls(input, 2, Tensor::strided(out.data(), DType::float32, shape, Sizes{1, 2}));
  EXPECT_EQ(out, (Floats{2, 8, 4, 10, 6, 12}));

  const Tensor one_stride_short = Tensor::strided(out.data(), DType::float32, shape, {1});
  EXPECT_THROW(muls(input, 2, one_stride_short), ropekit::Error);
  const Tensor too_deep(out.data(), DType::float32, Sizes(ROPEKIT_MAX_DIMS + 1, 1));
  EXPECT_THROW(muls(too_deep, 2, too_deep), ropekit::Error);
}

TEST_P(Ascend, APlanCanBeDestroyedWithoutRunning) {
  Operands o{stream};
  ASSERT_EQ(o.plan("half"), 0);
  EXPECT_EQ(aclDestroyAclOpExecutor(o.executor), 0);
  o.expect_untouched();
}

TEST_P(Ascend, AnEarlierCallsFaultIs361001AndChangesNothing) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU refuses a bad position at once";
  Operands o{stream};
  ASSERT_EQ(o.plan("half"), 0);
  Buffer<float> x(stream, {1, 2});
  Buffer<float> angles(stream, {0, 0});
  Buffer<int32_t> past_the_table(stream, {1});
  const Tensor head = x.view(DType::float32, {1, 1, 1, 2});
  const Tensor table = angles.view(DType::float32, {1, 1, 1, 2});
  ropekit::compat::aiter::rope_cached_positions_fwd_impl(
      head, head, table, table, past_the_table.view(DType::int32, {1, 1}), 0, false, false, stream);
  EXPECT_EQ(x.read(), (Floats{1, 2}));  // which waits for the kernel
  EXPECT_EQ(aclnnApplyRotaryPosEmbV2(nullptr, 0, o.executor, stream), 361001);
  EXPECT_TRUE(mentions(aclGetRecentErrMsg(), "earlier"));
  o.expect_untouched();
}

TEST_P(Ascend, ANullPointerIs161001) {
  Operands o{stream};
  const Tensor *q = &o.q.view, *k = &o.k.view, *cos = &o.cos.view, *sin = &o.sin.view;
  const auto expect_null = [](aclnnStatus status, const std::string& name) {
    EXPECT_EQ(status, 161001);
    EXPECT_EQ(aclGetRecentErrMsg(), name + " must not be null");
  };
  const auto plan = aclnnApplyRotaryPosEmbGetWorkspaceSize;
  expect_null(plan(nullptr, k, cos, sin, 1, &o.bytes, &o.executor), "q");
  expect_null(plan(q, nullptr, cos, sin, 1, &o.bytes, &o.executor), "k");
  expect_null(plan(q, k, nullptr, sin, 1, &o.bytes, &o.executor), "cos");
  expect_null(plan(q, k, cos, nullptr, 1, &o.bytes, &o.executor), "sin");
  expect_null(plan(q, k, cos, sin, 1, nullptr, &o.executor), "workspace_size");
  expect_null(plan(q, k, cos, sin, 1, &o.bytes, nullptr), "executor");
  expect_null(o.plan(nullptr), "rotary_mode");
  expect_null(aclnnApplyRotaryPosEmb(nullptr, 0, nullptr, stream), "executor");
  expect_null(aclDestroyAclOpExecutor(nullptr), "executor");
  o.k.view.data = nullptr;
  expect_null(o.plan("half"), "k");
  EXPECT_EQ(o.executor, nullptr);
}

TEST_P(Ascend, ABadTypeShapeLayoutOrModeIs161002) {
  const auto expect_invalid = [&](const char* mode, const char* part, const auto& spoil) {
    Operands o{stream};
    spoil(o);
    EXPECT_EQ(o.plan(mode), 161002) << part;
    EXPECT_TRUE(mentions(aclGetRecentErrMsg(), part));
    EXPECT_EQ(o.bytes, 99U);
    EXPECT_EQ(o.executor, nullptr);
    o.expect_untouched();
  };
  expect_invalid("neox", "rotary_mode", [](Operands&) {});
  expect_invalid("half", "layout must be", [](Operands& o) { o.layout = 5; });
  expect_invalid("half", "3 dimensions", [](Operands& o) { o.layout = 4; });
  expect_invalid("half", "int32", [](Operands& o) { o.q.view.dtype = ROPEKIT_INT32; });
  expect_invalid("half", "float16", [](Operands& o) { o.sin.view.dtype = ROPEKIT_FLOAT16; });
  expect_invalid("half", "cos must have", [](Operands& o) { o.cos.view.shape[1] = kSeq - 1; });
  expect_invalid("half", "negative", [](Operands& o) { o.k.view.shape[2] = -1; });
  expect_invalid("half", "overlap", [](Operands& o) { o.k.view.data = o.q.view.data; });
  expect_invalid("quarter", "blocks",
                 [](Operands& o) { o.cos.view.shape[3] = o.sin.view.shape[3] = 6; });
}

using BFloat16s = std::vector<uint16_t>;

float widened(uint16_t bits) { return static_cast<float>(decode(bits, 7)); }

float to_bfloat16(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::rint(fraction * 256), exponent - 8);
}

BFloat16s random_bfloat16s(int64_t count) {
  BFloat16s values;
  for (const float value : random_floats(count)) {
    values.push_back(static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16));
  }
  return values;
}

// One layer in bfloat16. The tables start at row 2 of longer ones.
struct Layer {
  Stream stream;
  int64_t query_heads = kQueryHeads;
  int64_t key_heads = kKeyHeads;
  int64_t head = kHead;
  BFloat16s q_values = random_bfloat16s(kBatch * kSeq * query_heads * head);
  BFloat16s k_values = random_bfloat16s(kBatch * kSeq * key_heads * head);
  Buffer<uint16_t> q{stream, q_values};
  Buffer<uint16_t> k{stream, k_values};
  Buffer<uint16_t> cos{stream, random_bfloat16s((kSeq + 2) * head)};
  Buffer<uint16_t> sin{stream, random_bfloat16s((kSeq + 2) * head)};
  Buffer<uint16_t> scratch{stream, BFloat16s(std::max(q_values.size(), k_values.size()))};

  void fused() {
    apply_rope_fused(stream, q.data(), kBatch, kSeq, query_heads, head, k.data(), key_heads,
                     cos.data() + 2 * head, sin.data() + 2 * head);
  }

  void manual(void* memory) {
    apply_rope_manual(stream, q.data(), kBatch, kSeq, query_heads, head, k.data(), key_heads,
                      cos.data() + 2 * head, sin.data() + 2 * head, memory);
  }

  void expect_rotated(const BFloat16s& x, const BFloat16s& got, bool rounds_the_product) {
    const BFloat16s& c = cos.read();
    const BFloat16s& s = sin.read();
    const int64_t per_token = std::ssize(x) / (kBatch * kSeq);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t entry = (2 + i / per_token % kSeq) * head + i % head;
      const float partner =
          i % head < head / 2 ? -widened(x[i + head / 2]) : widened(x[i - head / 2]);
      const float product = widened(x[i]) * widened(c[entry]);
      const float first = rounds_the_product ? to_bfloat16(product) : product;
      ASSERT_EQ(widened(got[i]), to_bfloat16(first + partner * widened(s[entry]))) << i;
    }
  }
};

TEST_P(Ascend, FusedRoundsOnceAndManualAlsoRoundsTheFirstProduct) {
  for (const auto& [query_heads, key_heads, head] :
       {std::array<int64_t, 3>{64, 4, 128}, {1, 3, 6}, {2, 0, 20}}) {
    for (const bool is_manual : {false, true}) {
      Layer layer{stream, query_heads, key_heads, head};
      is_manual ? layer.manual(layer.scratch.data()) : layer.fused();
      layer.expect_rotated(layer.q_values, layer.q.read(), is_manual);
      layer.expect_rotated(layer.k_values, layer.k.read(), is_manual);
    }
  }
}

TEST_P(Ascend, FusedIsOneLaunchAndManualIsEight) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has launches";
  Layer layer{stream};
  EXPECT_EQ(launches([&] { layer.fused(); }), 1U);
  EXPECT_EQ(launches([&] { layer.manual(layer.scratch.data()); }), 8U);
}

TEST_P(Ascend, ManualRefusesBeforeItsFirstStep) {
  Layer layer{stream, 2, 2};
  EXPECT_EQ(refusal([&] { layer.manual(nullptr); }), "scratch must not be null");
  EXPECT_TRUE(mentions(refusal([&] { layer.manual(layer.k.data()); }), "must not overlap"));
  layer.key_heads = -1;
  EXPECT_EQ(refusal([&] { layer.fused(); }), "Nk must not be negative, but got -1");
  layer.key_heads = 2;
  layer.head = 7;
  EXPECT_TRUE(mentions(refusal([&] { layer.manual(layer.scratch.data()); }), "even"));
  EXPECT_EQ(layer.q.read(), layer.q_values);
  EXPECT_EQ(layer.k.read(), layer.k_values);
}

template <class T>
void expect_muls(Stream stream, DType type, const std::vector<T>& x, float scalar,
                 const std::vector<T>& wanted, int64_t parts = 1) {
  Buffer<T> buffer(stream, x);
  const Tensor view = buffer.view(type, {std::ssize(x) / parts});
  muls(view, scalar, view, stream);
  EXPECT_EQ(buffer.read(), wanted);
}

TEST_P(Ascend, MulsFollowsTheRulesOfEachType) {
  expect_muls<float>(stream, DType::float32, {3, -1}, 0.5F, {1.5F, -0.5F});
  expect_muls<float>(stream, DType::complex64, {3, INFINITY}, 2, {6, INFINITY}, 2);
  expect_muls<uint16_t>(stream, DType::float16, {0x3c01, 0x7bff}, 1.5F, {0x3e02, 0x7c00});
  expect_muls<uint16_t>(stream, DType::complex32, {0x3c01, 0x7bff}, 1.5F, {0x3e02, 0x7c00}, 2);
  expect_muls<uint16_t>(stream, DType::bfloat16, {0x3f81, 0x3f83}, 1.5F, {0x3fc2, 0x3fc4});
  expect_muls<int16_t>(stream, DType::int16, {20000}, 2, {-25536});
  expect_muls<int32_t>(stream, DType::int32, {3, -3}, 0.5F, {1, -1});
  expect_muls<int64_t>(stream, DType::int64, {3, -3}, 0.5F, {2, -2});
  expect_muls<int32_t>(stream, DType::int32, {1 << 30}, 4, {2147483647});
  expect_muls<int32_t>(stream, DType::int32, {16777217}, 1, {16777218});
}

}  // namespace
