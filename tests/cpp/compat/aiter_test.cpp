#include "ropekit/compat/aiter.hpp"

#include <functional>

#include "compat/reference.hpp"

namespace {

using namespace ropekit::compat::aiter;
using namespace support;

constexpr int64_t kSeq = 6, kBatch = 2, kHeadsX = 2, kHeadsY = 3, kHead = 24, kRows = 12;
constexpr DType kFloat = DType::float32;

// The flags, random data, and tables with an independent value in every column.
struct Case {
  Case(Stream where, int flags, int64_t rotated)
      : stream(where),
        style(flags & 1),
        reuse((flags & 2) != 0),
        nope_first((flags & 4) != 0),
        width(rotated),
        columns(reuse ? width / 2 : width) {}

  Tensor table(Buffer<float>& values) const { return values.view(kFloat, {kRows, 1, 1, columns}); }

  // `row` maps a token to its table row.
  Floats expected(Buffer<float>& input, bool from_angles, bool adjoint,
                  const std::function<int64_t(int64_t)>& row) {
    Floats values = input.read();
    Floats c = cos.read();
    Floats s = sin.read();
    for (size_t i = 0; from_angles && i < c.size(); ++i) {
      s[i] = std::sin(c[i]);
      c[i] = std::cos(c[i]);
    }
    const int64_t heads = std::ssize(values) / kHead;
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t first = row(head / (heads / (kSeq * kBatch))) * columns;
      Turn{width, style == 1, reuse, adjoint}(
          &values[head * kHead + (nope_first ? kHead - width : 0)], &c[first], &s[first]);
    }
    return values;
  }

  Stream stream;
  int32_t style;
  bool reuse;
  bool nope_first;
  int64_t width;
  int64_t columns;
  Buffer<float> x{stream, random_floats(kSeq* kBatch* kHeadsX* kHead)};
  Buffer<float> y{stream, random_floats(kSeq* kBatch* kHeadsY* kHead)};
  Buffer<float> x_out{stream, x.read()};
  Buffer<float> y_out{stream, y.read()};
  Buffer<float> cos{stream, random_floats(kRows* columns)};  // also serves as the angles
  Buffer<float> sin{stream, random_floats(kRows* columns)};
};

ROPEKIT_TEST_ON_EACH_DEVICE(Aiter);

TEST_P(Aiter, TheTwelveSbhdFunctionsFollowEveryFlag) {
  const std::vector<int64_t> position_values{3, 9, 4, 4, 11, 2, 7, 5, 6, 10, 8, 3};
  const std::vector<int64_t> offset_values{-3, 2, 0, 7, -5, 1, 1, -2, 3, -9, 0, 4};
  const auto in_order = [](int64_t token) { return token / kBatch; };
  const auto by_position = [&](int64_t token) { return position_values[token]; };
  const auto by_sum = [&](int64_t token) { return position_values[token] + offset_values[token]; };
  Buffer<int64_t> position_buffer(stream, position_values);
  Buffer<int64_t> offset_buffer(stream, offset_values);
  const Tensor positions = position_buffer.view(DType::int64, {kSeq, kBatch});
  const Tensor offsets = offset_buffer.view(DType::int64, {kSeq, kBatch});

  for (int flags = 0; flags < 16; ++flags) {
    SCOPED_TRACE(flags);
    Case c(stream, flags, flags < 8 ? kHead : 16);
    const auto data = [](Buffer<float>& values, int64_t heads) {
      return values.view(kFloat, {kSeq, kBatch, heads, kHead});
    };
    const auto check = [&](auto one, auto two, bool from_angles, bool adjoint, auto row,
                           auto... arguments) {
      one(data(c.y_out, kHeadsY), data(c.y, kHeadsY), arguments..., c.style, c.reuse, c.nope_first,
          stream);
      EXPECT_TRUE(close(c.y_out.read(), c.expected(c.y, from_angles, adjoint, row)));
      c.y_out = Buffer<float>(stream, c.y.read());
      two(data(c.x_out, kHeadsX), data(c.y_out, kHeadsY), data(c.x, kHeadsX),
          data(c.y_out, kHeadsY), arguments..., c.style, c.reuse, c.nope_first, stream);
      EXPECT_TRUE(close(c.x_out.read(), c.expected(c.x, from_angles, adjoint, row)));
      EXPECT_TRUE(close(c.y_out.read(), c.expected(c.y, from_angles, adjoint, row)));
    };
    const Tensor cos = c.table(c.cos);
    const Tensor sin = c.table(c.sin);
    check(rope_fwd_impl, rope_2c_fwd_impl, true, false, in_order, cos);
    check(rope_bwd_impl, rope_2c_bwd_impl, true, true, in_order, cos);
    check(rope_cached_fwd_impl, rope_cached_2c_fwd_impl, false, false, in_order, cos, sin);
    check(rope_cached_bwd_impl, rope_cached_2c_bwd_impl, false, true, in_order, cos, sin);
    check(rope_cached_positions_fwd_impl, rope_cached_positions_2c_fwd_impl, false, false,
          by_position, cos, sin, positions);
    check(rope_cached_positions_offsets_fwd_impl, rope_cached_positions_offsets_2c_fwd_impl, false,
          false, by_sum, cos, sin, positions, offsets);
  }
}

TEST_P(Aiter, EachPackedSequenceRestartsAtRowZero) {
  Buffer<int32_t> cu_seqlens(stream, {0, 5, 5, 12});
  for (int flags = 0; flags < 16; ++flags) {
    const bool adjoint = flags >= 8;
    Case c(stream, flags, 16);
    (adjoint ? rope_thd_bwd_impl : rope_thd_fwd_impl)(
        c.x_out.view(kFloat, {12, kHeadsX, kHead}), c.x.view(kFloat, {12, kHeadsX, kHead}),
        cu_seqlens.view(DType::int32, {4}), c.table(c.cos), c.style, c.reuse, c.nope_first, stream);
    const auto row = [](int64_t token) { return token < 5 ? token : token - 5; };
    EXPECT_TRUE(close(c.x_out.read(), c.expected(c.x, true, adjoint, row))) << flags;
  }
}

TEST_P(Aiter, AnImageTurnsEachHalfByItsOwnAxisInOneLaunch) {
  constexpr int64_t kHeight = 2, kWidth = 3;
  for (int flags = 0; flags < 16; ++flags) {
    const bool adjoint = flags >= 8;
    Case c(stream, flags, kHead / 2);
    Case w(stream, flags, kHead / 2);
    const auto call = [&] {
      (adjoint ? rope_2d_bwd_impl : rope_2d_fwd_impl)(
          c.x_out.view(kFloat, {kBatch, kSeq, kHeadsX, kHead}),
          c.x.view(kFloat, {kBatch, kSeq, kHeadsX, kHead}),
          c.cos.view(kFloat, {1, 4, 1, c.columns}), c.sin.view(kFloat, {1, 4, 1, c.columns}),
          w.cos.view(kFloat, {1, 1, 5, c.columns}), w.sin.view(kFloat, {1, 1, 5, c.columns}),
          kHeight, kWidth, c.style, c.reuse, c.nope_first, stream);
    };
    call();
    Floats wanted = c.x.read();
    const Turn turn{kHead / 2, c.style == 1, c.reuse, adjoint};
    for (int64_t head = 0; head < kBatch * kSeq * kHeadsX; ++head) {
      const int64_t pixel = head / kHeadsX % kSeq;
      const int64_t row = pixel / kWidth * c.columns;
      const int64_t column = pixel % kWidth * c.columns;
      turn(&wanted[head * kHead], &c.cos.read()[row], &c.sin.read()[row]);
      turn(&wanted[head * kHead + kHead / 2], &w.cos.read()[column], &w.sin.read()[column]);
    }
    EXPECT_TRUE(close(c.x_out.read(), wanted)) << flags;
    if (on_gpu()) {
      EXPECT_EQ(launches(call), 1U);
    }
  }
}

TEST_P(Aiter, AnAbsentTensorIsAnErrorAndNeverADefault) {
  Case c(stream, 0, kHead);
  const Floats before = c.x.read();
  const Tensor x = c.x.view(kFloat, {kSeq, kBatch, kHeadsX, kHead});
  const Tensor table = c.table(c.cos);
  const Tensor none;
  EXPECT_EQ(refusal([&] { rope_fwd_impl(none, x, table, 0, false, false, stream); }),
            "output must not be null");
  EXPECT_EQ(refusal([&] { rope_2c_fwd_impl(x, none, x, none, table, 0, false, false, stream); }),
            "output_y must not be null");
  EXPECT_EQ(refusal([&] {
              rope_cached_positions_fwd_impl(x, x, table, table, none, 0, false, false, stream);
            }),
            "positions must not be null");
  EXPECT_EQ(refusal([&] { rope_thd_fwd_impl(x, x, none, table, 0, false, false, stream); }),
            "cu_seqlens must not be null");
  const Stream elsewhere{ropekit::cuda_device(9), nullptr};
  EXPECT_TRUE(
      mentions(refusal([&] { rope_fwd_impl(x, x, table, 0, false, false, elsewhere); }), "stream"));
  EXPECT_EQ(c.x.read(), before);
}

}  // namespace
