#include "ropekit/compat/cambricon.hpp"

#include "compat/reference.hpp"

namespace {

using namespace ropekit::compat::cambricon;
using namespace support;

constexpr KernelStatus kSuccess = KernelStatus::KERNEL_STATUS_SUCCESS;
constexpr int64_t kBatch = 4, kMaxLength = 5, kHeads = 3, kHead = 24, kRows = 16;
constexpr int64_t kInHead = kHead + 4, kInToken = kHeads * kInHead + 8, kOutToken = kHeads * kHead;

// A packed or a padded batch. The buffers hold its true token count and no more.
struct Batch {
  Batch(Stream where, bool is_packed)
      : stream(where),
        packed(is_packed),
        starts(packed ? std::vector<int32_t>{0, 2, 2, 7, 10}
                      : std::vector<int32_t>{0, 5, 10, 15, 20}) {}

  const int32_t* boundaries() { return packed ? cu_seq_lens.data() : nullptr; }

  // Calls turn(head, sequence, index in the sequence, token) on a dense copy of each head.
  template <class Rotate>
  Floats expected(const Rotate& turn) {
    Floats result;
    const Floats& values = input.read();
    for (int64_t n = 0; n < kBatch; ++n) {
      for (int64_t token = starts[n]; token < starts[n + 1]; ++token) {
        for (int64_t head = 0; head < kHeads; ++head) {
          const float* first = &values[token * kInToken + head * kInHead];
          result.insert(result.end(), first, first + kHead);
          turn(&result[result.size() - kHead], n, token - starts[n], token);
        }
      }
    }
    return result;
  }

  Stream stream;
  bool packed;
  std::vector<int32_t> starts;
  int64_t tokens = starts.back();
  Buffer<int32_t> cu_seq_lens{stream, starts};
  Buffer<float> input{stream, random_floats(tokens* kInToken)};
  Buffer<float> output{stream, Floats(tokens* kOutToken, 9)};
};

std::vector<int32_t> scattered(int64_t count, int32_t limit) {
  std::vector<int32_t> values(count);
  for (int32_t i = 0; i < count; ++i) values[i] = (7 * i + 3) % limit;
  return values;
}

ROPEKIT_TEST_ON_EACH_DEVICE(Cambricon);

TEST_P(Cambricon, RotaryEmbeddingFollowsEveryFlag) {
  for (int flags = 0; flags < 64; ++flags) {
    const bool interleaved = (flags & 1) != 0;
    const bool discrete = (flags & 2) != 0;
    const bool dynamic_ntk = (flags & 4) != 0;
    const bool has_offsets = discrete || (flags & 8) != 0;
    const int64_t width = (flags & 16) != 0 ? kHead : 12;
    Batch batch(stream, (flags & 32) != 0);
    const std::vector<int32_t> offsets = scattered(discrete ? batch.tokens : kBatch, 11);
    Buffer<int32_t> seq_offsets(stream, offsets);
    const Floats table = random_floats(kBatch * kRows * 2 * width);  // cos and sin side by side
    Buffer<float> cos_sin(stream, table);

    ASSERT_EQ(invokeRotaryEmbedding(
                  stream, batch.output.data(), batch.input.data(), cos_sin.data() + width,
                  cos_sin.data(), has_offsets ? seq_offsets.data() : nullptr, batch.boundaries(),
                  kBatch, kMaxLength, kHeads, kHead, kRows, width, 2 * width, kInToken, kInHead,
                  kOutToken, kHead, interleaved, discrete, dynamic_ntk, DType::float32),
              kSuccess)
        << ropekit_last_error();
    const Floats wanted = batch.expected([&](float* head, int64_t n, int64_t i, int64_t token) {
      const int64_t position = discrete ? offsets[token] : i + (has_offsets ? offsets[n] : 0);
      const float* row = &table[((dynamic_ntk ? n * kRows : 0) + position) * 2 * width];
      Turn{width, interleaved}(head, row, row + width);
    });
    EXPECT_TRUE(close(batch.output.read(), wanted)) << flags;
  }
}

TEST_P(Cambricon, MemoryPastThePackedTotalMayBelongToAnotherTensor) {
  // Two tokens in, two tokens out, and then the tables, all within the bound of 2 * 8 tokens.
  Buffer<float> memory(stream, {1, 2, 3, 4, 0, 0, 0, 0, 2, 2, 0, 0});
  Buffer<int32_t> cu_seq_lens(stream, {0, 1, 2});
  float* first = memory.data();
  ASSERT_EQ(invokeRotaryEmbedding(stream, first + 4, first, first + 10, first + 8, nullptr,
                                  cu_seq_lens.data(), 2, 8, 1, 2, 1, 2, 2, 2, 2, 2, 2, false, false,
                                  false, DType::float32),
            kSuccess)
      << ropekit_last_error();
  EXPECT_EQ(memory.read(), (Floats{1, 2, 3, 4, 2, 4, 6, 8, 2, 2, 0, 0}));
}

TEST(CambriconOnTheCpu, APackedOutputThatCoversLaterInputTokensIsRefused) {
  const Floats before = random_floats(5 * 4);
  Floats memory = before;
  const Floats table = random_floats(4 * 4);
  const int32_t cu_seq_lens[] = {0, 3};
  const int32_t positions[] = {0, 1, 2, 0, 1, 2};
  float* input = memory.data();
  float* output = input + 2 * 4;
  EXPECT_NE(
      invokeRotaryEmbedding({}, output, input, table.data(), table.data(), nullptr, cu_seq_lens, 1,
                            4, 1, 4, 4, 4, 4, 4, 4, 4, 4, false, false, false, DType::float32),
      kSuccess);
  EXPECT_TRUE(mentions(ropekit_last_error(), "overlap"));
  EXPECT_NE(invokeGlm6BRotaryEmbedding({}, output, input, table.data(), table.data(), positions,
                                       cu_seq_lens, 1, 4, 3, 1, 4, 4, 2, 4, 4, 4, 4, false,
                                       DType::float32),
            kSuccess);
  EXPECT_TRUE(mentions(ropekit_last_error(), "overlap"));
  EXPECT_EQ(memory, before);
}

TEST_P(Cambricon, Glm6BTurnsEachHalfByItsOwnRowInOneLaunch) {
  for (int flags = 0; flags < 4; ++flags) {
    const bool interleaved = (flags & 1) != 0;
    Batch batch(stream, (flags & 2) != 0);
    const std::vector<int32_t> positions = scattered(2 * batch.tokens, 13);
    Buffer<int32_t> seq_offsets(stream, positions);
    const Floats table = random_floats(kRows * kHead);
    Buffer<float> cos_sin(stream, table);
    const auto call = [&] {
      EXPECT_EQ(invokeGlm6BRotaryEmbedding(
                    stream, batch.output.data(), batch.input.data(), cos_sin.data() + kHead / 2,
                    cos_sin.data(), seq_offsets.data(), batch.boundaries(), kBatch, kMaxLength,
                    batch.tokens, kHeads, kHead, kRows, kHead, kInToken, kInHead, kOutToken, kHead,
                    interleaved, DType::float32),
                kSuccess)
          << ropekit_last_error();
    };
    call();
    const Floats wanted = batch.expected([&](float* head, int64_t, int64_t, int64_t token) {
      for (const int64_t side : {0, 1}) {
        const float* row = &table[positions[side * batch.tokens + token] * kHead];
        Turn{kHead / 2, interleaved}(head + side * kHead / 2, row, row + kHead / 2);
      }
    });
    EXPECT_TRUE(close(batch.output.read(), wanted)) << flags;
    if (on_gpu()) {
      EXPECT_EQ(launches(call), 1U);
    }
  }
}

// A valid padded call, for a test to spoil.
struct Arguments {
  float* output;
  const float* input;
  const float* table;
  const int32_t* offsets = nullptr;
  int64_t batch = kBatch;
  int64_t max_seq_len = kMaxLength;
  int64_t rows = kRows;
  int64_t width = kHead;
  int64_t output_token = kOutToken;
  bool discrete = false;
  DType type = DType::float32;

  [[nodiscard]] std::string error(Stream stream) const {
    const KernelStatus status = invokeRotaryEmbedding(
        stream, output, input, table, table, offsets, nullptr, batch, max_seq_len, kHeads, kHead,
        rows, width, kHead, kInToken, kInHead, output_token, kHead, false, discrete, false, type);
    return status == kSuccess ? "" : ropekit_last_error();
  }
};

TEST_P(Cambricon, BadArgumentsFailWithAMessageAndChangeNothing) {
  Batch batch(stream, false);
  Buffer<float> table(stream, random_floats(kRows * kHead));
  const auto error = [&](auto Arguments::*field, auto value) {
    Arguments arguments{batch.output.data(), batch.input.data(), table.data()};
    arguments.*field = value;
    return arguments.error(stream);
  };
  EXPECT_EQ(error(&Arguments::output, nullptr), "output must not be null");
  EXPECT_EQ(error(&Arguments::input, nullptr), "input must not be null");
  EXPECT_EQ(error(&Arguments::table, nullptr), "sin_table must not be null");
  EXPECT_EQ(error(&Arguments::batch, -1), "batch must not be negative, but got -1");
  EXPECT_TRUE(mentions(error(&Arguments::max_seq_len, INT64_MAX), "must fit 64 bits"));
  EXPECT_TRUE(mentions(error(&Arguments::discrete, true), "seq_offsets"));
  EXPECT_TRUE(mentions(error(&Arguments::rows, kMaxLength - 1), "position"));
  EXPECT_TRUE(mentions(error(&Arguments::width, 0), "rotary_dim"));
  EXPECT_TRUE(mentions(error(&Arguments::width, 7), "rotary_dim"));
  EXPECT_TRUE(mentions(error(&Arguments::width, kHead + 2), "rotary_dim"));
  EXPECT_TRUE(mentions(error(&Arguments::output_token, 0), "overlap"));
  EXPECT_TRUE(mentions(error(&Arguments::type, DType::int32), "int32"));
  EXPECT_EQ(invokeGlm6BRotaryEmbedding(stream, batch.output.data(), batch.input.data(),
                                       table.data(), table.data(), nullptr, nullptr, kBatch,
                                       kMaxLength, batch.tokens, kHeads, kHead, kRows, kHead,
                                       kInToken, kInHead, kOutToken, kHead, false, DType::float32),
            KernelStatus::KERNEL_STATUS_FAILED);
  EXPECT_STREQ(ropekit_last_error(), "seq_offsets must not be null");
  EXPECT_EQ(batch.output.read(), Floats(batch.tokens * kOutToken, 9));
}

TEST_P(Cambricon, AnOffsetPastTheTableFailsOnTheCpuAndIsRecordedOnAGpu) {
  Batch batch(stream, false);
  Buffer<float> table(stream, random_floats(kRows * kHead));
  Buffer<int32_t> offsets(stream, {0, 0, kRows - kMaxLength + 1, 0});
  const Arguments arguments{batch.output.data(), batch.input.data(), table.data(), offsets.data()};
  const std::string error = arguments.error(stream);
  if (on_gpu()) {
    EXPECT_EQ(error, "");
    EXPECT_EQ(ropekit_synchronize(0), ROPEKIT_OUT_OF_RANGE);
  } else {
    EXPECT_EQ(batch.output.read(), Floats(batch.tokens * kOutToken, 9));
  }
  EXPECT_TRUE(mentions(ropekit_last_error(), "16"));
}

}  // namespace
