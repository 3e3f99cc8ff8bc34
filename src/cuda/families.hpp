// Which kernels are compiled. A family is one schedule with a set of allowed features; schedule.hpp
// gives a call to the first family that allows all of its own.
//
// A fast family has a kernel for each data type, pairing and source of angles. A general one has
// one for each data type and Vec width, and asks about everything else at run time.
#pragma once

#include "cuda/plan.hpp"

namespace ropekit::gpu {

inline constexpr core::Features kSimpleLookup = kPositions | kTables | kAdjointTables;
inline constexpr core::Features kAnyLookup =
    kSimpleLookup | kOffsets | kAxes | kMaxLength | kCuSeqlens;
inline constexpr core::Features kAnyStore = kStore | kConvertsCache;
inline constexpr core::Features kModelRounding = kEager | kRoundBeforeWeight | kRoundBetween;
inline constexpr core::Features kRmsNorm = kNorm | kRowSums | kFloat32Parameters | kWeightPerHead;
inline constexpr core::Features kOtherNorms =
    kLayerNorm | kBias | kNormAfter | kPartialNorm | kNoWeight;
inline constexpr core::Features kQuantization = kConvertsResult | kScaleTensors;
inline constexpr core::Features kAnyStage = kRmsNorm | kOtherNorms | kRoundBeforeWeight |
                                            kRoundBetween | kSteps | kAnyStore | kQuantization;

// The data types and Vec widths that a family is compiled for.
using Shapes = uint32_t;
inline constexpr Shapes kWide16 = 1;    // 16-bit types, in 16 bytes
inline constexpr Shapes kNarrow16 = 2;  // 16-bit types, in 8 bytes
inline constexpr Shapes kWide32 = 4;
inline constexpr Shapes kWideFp8 = 8;
inline constexpr Shapes kOtherFp8 = 16;
inline constexpr Shapes kOtherData = 32;  // single elements, and float64
inline constexpr Shapes kAnyData = kWide16 | kNarrow16 | kWide32 | kOtherData;

// 0 for a width that AccessPattern never chooses.
constexpr Shapes shape_of(size_t element_bytes, int width) {
  if (element_bytes == 1) return width == 8 ? kWideFp8 : width == 1 ? kOtherFp8 : 0;
  if (width == 1 || (element_bytes == 8 && width == 2)) return kOtherData;
  if (element_bytes == 2) return width == 8 ? kWide16 : width == 4 ? kNarrow16 : 0;
  return element_bytes == 4 && width == 4 ? kWide32 : 0;
}

enum class Schedule { decode, throughput, backward };

template <Schedule kItsSchedule, Shapes kItsShapes, core::Features kItsAllowed,
          core::Features kItsRequired = 0>
struct Family {
  static constexpr Schedule kSchedule = kItsSchedule;
  static constexpr Shapes kShapes = kItsShapes;
  static constexpr core::Features kAllowed = kItsAllowed | kItsRequired;
  static constexpr core::Features kRequired = kItsRequired;
};

// In a decode step even a test that fails costs time, so each form that models use has its own.
struct PlainDecode : Family<Schedule::decode, kNarrow16 | kWide32, kSimpleLookup | kEager> {
  static constexpr const char* kName = "PlainDecode";
};
struct StoreDecode
    : Family<Schedule::decode, kNarrow16 | kWide32, kSimpleLookup | kAnyStore, kStore> {
  static constexpr const char* kName = "StoreDecode";
};
struct NormDecode
    : Family<Schedule::decode, kNarrow16 | kWide32, kSimpleLookup | kAnyStore, kNorm> {
  static constexpr const char* kName = "NormDecode";
};
struct LookupDecode : Family<Schedule::decode, kNarrow16,
                             kSimpleLookup | kOuterTokens | kOffsets | kAnyStore | kNorm |
                                 kFloat32Parameters | kModelRounding> {
  static constexpr const char* kName = "LookupDecode";
};
struct AxesDecode : Family<Schedule::decode, kNarrow16, kPositions | kAnyStore | kNorm, kAxes> {
  static constexpr const char* kName = "AxesDecode";
};
struct SegmentDecode
    : Family<Schedule::decode, kNarrow16, kSimpleLookup | kAnyStore | kNorm, kSegments> {
  static constexpr const char* kName = "SegmentDecode";
};
struct LayerNormDecode
    : Family<Schedule::decode, kNarrow16, kPositions | kAnyStore | kBias, kNorm | kLayerNorm> {
  static constexpr const char* kName = "LayerNormDecode";
};
struct WeightPerHeadDecode : Family<Schedule::decode, kNarrow16, kPositions | kAnyStore | kRowSums,
                                    kNorm | kWeightPerHead> {
  static constexpr const char* kName = "WeightPerHeadDecode";
};
struct NormAfterDecode
    : Family<Schedule::decode, kNarrow16, kPositions | kAnyStore | kNoWeight, kNorm | kNormAfter> {
  static constexpr const char* kName = "NormAfterDecode";
};
struct LatentDecode : Family<Schedule::decode, kNarrow16, kPositions | kAnyStore,
                             kNorm | kPartialNorm | kSegments | kRowSums> {
  static constexpr const char* kName = "LatentDecode";
};
struct QuantizedDecode : Family<Schedule::decode, kNarrow16,
                                kPositions | kAnyStore | kNorm | kScaleTensors, kConvertsResult> {
  static constexpr const char* kName = "QuantizedDecode";
};
struct CombinedDecode : Family<Schedule::decode, kNarrow16 | kWide32,
                               kSimpleLookup | kOuterTokens | kOffsets | kAxes | kAnyStore | kNorm |
                                   kFloat32Parameters | kSegments | kRowSums | kModelRounding> {
  static constexpr const char* kName = "CombinedDecode";
};
struct ExtendedDecode : Family<Schedule::decode, kNarrow16,
                               kAnyLookup | kOuterTokens | kAnyStore | kRmsNorm | kOtherNorms |
                                   kSegments | kModelRounding | kQuantization> {
  static constexpr const char* kName = "ExtendedDecode";
};
struct TablesPerHead : Family<Schedule::decode, kNarrow16,
                              kSimpleLookup | kRmsNorm | kModelRounding, kTablesPerHead | kTables> {
  static constexpr const char* kName = "TablesPerHead";
};

struct Plain : Family<Schedule::throughput, kWide16 | kNarrow16 | kWide32,
                      kAnyLookup | kTokensEndEarly | kEager> {
  static constexpr const char* kName = "Plain";
};
struct Shift : Family<Schedule::throughput, kWide16 | kWideFp8, kPositions, kShift> {
  static constexpr const char* kName = "Shift";
};
struct Fused : Family<Schedule::throughput, kWide16 | kWide32,
                      kAnyLookup | kAnyStore | kRmsNorm | kModelRounding> {
  static constexpr const char* kName = "Fused";
};
struct Extended : Family<Schedule::throughput, kWide16,
                         kAnyLookup | kAnyStore | kRmsNorm | kOtherNorms | kSegments |
                             kModelRounding | kQuantization> {
  static constexpr const char* kName = "Extended";
};
struct GeneralPlain
    : Family<Schedule::throughput, kAnyData | kWideFp8 | kOtherFp8, kAllFeatures & ~kAnyStage> {
  static constexpr const char* kName = "GeneralPlain";
};
struct General : Family<Schedule::throughput, kAnyData, kAllFeatures & ~kShift> {
  static constexpr const char* kName = "General";
};

struct FusedBackward : Family<Schedule::backward, kWide16 | kWide32, kAnyLookup | kRmsNorm, kNorm> {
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
