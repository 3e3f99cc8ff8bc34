// Which kernels are compiled. A family is one schedule with a set of allowed features; schedule.hpp
// gives a call to the first family that allows all of its own.
//
// A fast family has a kernel for each data type, pairing and source of angles. A general one has
// one for each data type and Vec width, and asks about everything else at run time.
#pragma once

#include "cuda/plan.hpp"

namespace ropekit::gpu {

inline constexpr core::Features kSimpleLookup = kPositions | kTables | kAdjointTables;
inline constexpr core::Features kTableFreeLookup =
    kPositions | kOffsets | kAxes | kMaxLength | kCuSeqlens;
inline constexpr core::Features kAnyLookup = kSimpleLookup | kTableFreeLookup;
inline constexpr core::Features kAnyStore = kStore | kConvertsCache;
inline constexpr core::Features kModelRounding = kEager | kRoundBeforeWeight | kRoundBetween;
inline constexpr core::Features kRmsNorm = kNorm | kRowSums | kFloat32Parameters | kWeightPerHead;
inline constexpr core::Features kOtherNorms =
    kLayerNorm | kBias | kNormAfter | kPartialNorm | kNoWeight;
inline constexpr core::Features kQuantization = kConvertsResult | kScaleTensors;
inline constexpr core::Features kAnyStage = kRmsNorm | kOtherNorms | kRoundBeforeWeight |
                                            kRoundBetween | kMultiPassNorm | kAnyStore |
                                            kQuantization;

// The data types and Vec widths that a family is compiled for.
using VecFormats = uint32_t;
inline constexpr VecFormats k16BitX8 = 1;  // 16-bit types, in 16 bytes
inline constexpr VecFormats k16BitX4 = 2;  // 16-bit types, in 8 bytes
inline constexpr VecFormats kFloatX4 = 4;
inline constexpr VecFormats kFp8X8 = 8;
inline constexpr VecFormats kFp8X1 = 16;
inline constexpr VecFormats kOtherData = 32;  // single elements, and float64
inline constexpr VecFormats kAnyData = k16BitX8 | k16BitX4 | kFloatX4 | kOtherData;

// 0 for a width that AccessPattern never chooses.
constexpr VecFormats vec_format(size_t element_bytes, int width) {
  if (element_bytes == 1) return width == 8 ? kFp8X8 : width == 1 ? kFp8X1 : 0;
  if (width == 1 || (element_bytes == 8 && width == 2)) return kOtherData;
  if (element_bytes == 2) return width == 8 ? k16BitX8 : width == 4 ? k16BitX4 : 0;
  return element_bytes == 4 && width == 4 ? kFloatX4 : 0;
}

enum class Schedule { decode, throughput, backward };

template <Schedule kItsSchedule, VecFormats kItsFormats, core::Features kItsAllowed,
          core::Features kItsRequired = 0>
struct Family {
  static constexpr Schedule kSchedule = kItsSchedule;
  static constexpr VecFormats kFormats = kItsFormats;
  static constexpr core::Features kAllowed = kItsAllowed | kItsRequired;
  static constexpr core::Features kRequired = kItsRequired;
};

// In a decode step even a test that fails costs time, so each form that models use has its own.
struct PlainDecode : Family<Schedule::decode, k16BitX4 | kFloatX4, kSimpleLookup | kEager> {
  static constexpr const char* kName = "PlainDecode";
};
struct StoreDecode
    : Family<Schedule::decode, k16BitX4 | kFloatX4, kSimpleLookup | kAnyStore, kStore> {
  static constexpr const char* kName = "StoreDecode";
};
struct NormDecode
    : Family<Schedule::decode, k16BitX4 | kFloatX4, kSimpleLookup | kAnyStore, kNorm> {
  static constexpr const char* kName = "NormDecode";
};
struct SequenceDecode
    : Family<Schedule::decode, k16BitX4, kPositions | kOuterTokens | kOffsets | kAnyStore | kNorm> {
  static constexpr const char* kName = "SequenceDecode";
};
struct Float32WeightDecode
    : Family<Schedule::decode, k16BitX4, kPositions | kAnyStore, kNorm | kFloat32Parameters> {
  static constexpr const char* kName = "Float32WeightDecode";
};
struct TablesDecode : Family<Schedule::decode, k16BitX4,
                             kSimpleLookup | kOuterTokens | kOffsets | kAnyStore | kNorm |
                                 kFloat32Parameters | kModelRounding,
                             kTables> {
  static constexpr const char* kName = "TablesDecode";
};
struct AxesDecode : Family<Schedule::decode, k16BitX4, kPositions | kAnyStore | kNorm, kAxes> {
  static constexpr const char* kName = "AxesDecode";
};
struct SegmentDecode
    : Family<Schedule::decode, k16BitX4, kSimpleLookup | kAnyStore | kNorm, kSegments> {
  static constexpr const char* kName = "SegmentDecode";
};
struct LayerNormDecode : Family<Schedule::decode, k16BitX4, kPositions | kAnyStore | kBias,
                                kNorm | kLayerNorm | kOneHead> {
  static constexpr const char* kName = "LayerNormDecode";
};
struct WeightPerHeadDecode : Family<Schedule::decode, k16BitX4, kPositions | kAnyStore | kRowSums,
                                    kNorm | kWeightPerHead> {
  static constexpr const char* kName = "WeightPerHeadDecode";
};
struct NormAfterDecode
    : Family<Schedule::decode, k16BitX4, kPositions | kAnyStore | kNoWeight, kNorm | kNormAfter> {
  static constexpr const char* kName = "NormAfterDecode";
};
struct LatentDecode : Family<Schedule::decode, k16BitX4, kPositions | kAnyStore,
                             kNorm | kPartialNorm | kSegments | kRowSums | kOneHead> {
  static constexpr const char* kName = "LatentDecode";
};
struct QuantizedDecode
    : Family<Schedule::decode, k16BitX4, kPositions | kAnyStore | kNorm | kScaleTensors,
             kConvertsResult | kOneHead> {
  static constexpr const char* kName = "QuantizedDecode";
};
struct CombinedDecode : Family<Schedule::decode, k16BitX4 | kFloatX4,
                               kSimpleLookup | kOuterTokens | kOffsets | kAxes | kAnyStore | kNorm |
                                   kFloat32Parameters | kSegments | kRowSums | kModelRounding> {
  static constexpr const char* kName = "CombinedDecode";
};
struct ExtendedDecode : Family<Schedule::decode, k16BitX4,
                               kAnyLookup | kOuterTokens | kAnyStore | kRmsNorm | kOtherNorms |
                                   kSegments | kModelRounding | kQuantization | kOneHead> {
  static constexpr const char* kName = "ExtendedDecode";
};
struct TablesPerHeadDecode
    : Family<Schedule::decode, k16BitX4, kSimpleLookup | kOuterTokens | kRmsNorm | kModelRounding,
             kTablesPerHead | kTables> {
  static constexpr const char* kName = "TablesPerHeadDecode";
};

struct Plain : Family<Schedule::throughput, k16BitX8 | k16BitX4 | kFloatX4,
                      kAnyLookup | kTokensEndEarly | kEager> {
  static constexpr const char* kName = "Plain";
};
struct Shift : Family<Schedule::throughput, k16BitX8 | kFp8X8, kPositions, kShift> {
  static constexpr const char* kName = "Shift";
};
struct Fused : Family<Schedule::throughput, k16BitX8 | kFloatX4,
                      kAnyLookup | kAnyStore | kRmsNorm | kModelRounding> {
  static constexpr const char* kName = "Fused";
};
// Extended serves these forms too, but its tests and its registers leave it short of the ceiling.
struct LayerNorm : Family<Schedule::throughput, k16BitX8, kTableFreeLookup | kAnyStore | kBias,
                          kNorm | kLayerNorm> {
  static constexpr const char* kName = "LayerNorm";
};
struct NormAfter : Family<Schedule::throughput, k16BitX8, kTableFreeLookup | kAnyStore | kNoWeight,
                          kNorm | kNormAfter> {
  static constexpr const char* kName = "NormAfter";
};
struct Segment
    : Family<Schedule::throughput, k16BitX8, kTableFreeLookup | kAnyStore | kNorm, kSegments> {
  static constexpr const char* kName = "Segment";
};
struct Latent : Family<Schedule::throughput, k16BitX8, kTableFreeLookup | kAnyStore,
                       kNorm | kPartialNorm | kSegments | kRowSums> {
  static constexpr const char* kName = "Latent";
};
struct Quantized : Family<Schedule::throughput, k16BitX8,
                          kTableFreeLookup | kAnyStore | kNorm | kScaleTensors, kConvertsResult> {
  static constexpr const char* kName = "Quantized";
};
struct TablesPerHead : Family<Schedule::throughput, k16BitX8,
                              kSimpleLookup | kRmsNorm | kModelRounding, kTablesPerHead | kTables> {
  static constexpr const char* kName = "TablesPerHead";
};
struct Extended : Family<Schedule::throughput, k16BitX8,
                         kAnyLookup | kAnyStore | kRmsNorm | kOtherNorms | kSegments |
                             kModelRounding | kQuantization> {
  static constexpr const char* kName = "Extended";
};
struct GeneralPlain
    : Family<Schedule::throughput, kAnyData | kFp8X8 | kFp8X1, kAllFeatures & ~kAnyStage> {
  static constexpr const char* kName = "GeneralPlain";
};
struct General : Family<Schedule::throughput, kAnyData, kAllFeatures & ~kShift> {
  static constexpr const char* kName = "General";
};

struct FusedBackward
    : Family<Schedule::backward, k16BitX8 | kFloatX4, kAnyLookup | kRmsNorm | kSegments, kNorm> {
  static constexpr const char* kName = "FusedBackward";
};
struct GeneralBackward
    : Family<Schedule::backward, kAnyData,
             kAllFeatures & ~(kAnyStore | kShift | kQuantization | kModelRounding), kNorm> {
  static constexpr const char* kName = "GeneralBackward";
};

// Launches the family's kernel for this plan, or returns false if it has none. launch.hpp defines
// it, and each launch_*.cu instantiates a few families, so that they build in parallel.
template <class TheFamily, class Queue>
bool try_launch(const core::Job& job, const Plan& plan, const core::NormBackward* backward,
                Queue& queue);

}  // namespace ropekit::gpu
