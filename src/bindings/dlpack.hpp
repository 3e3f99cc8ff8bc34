// The part of the DLPack ABI (major version 1) that ropekit reads.
#pragma once

#include <cstdint>

namespace ropekit::python::dlpack {

inline constexpr uint32_t kMajorVersion = 1;

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3 };

enum TypeCode : uint8_t {
  kInt = 0,
  kFloat = 2,
  kBfloat = 4,
  kComplex = 5,
  kFloat8E4M3Fn = 10,
  kFloat8E5M2 = 12,
};

// DLTensor.
struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  int64_t* shape;
  int64_t* strides;  // null before version 1.2 means row-major
  uint64_t byte_offset;
};

// DLPackExchangeAPI. Its functions return 0, or set a Python exception.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const ExchangeApi* previous;  // an older version, or null
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*borrow)(void* object, Tensor* out);  // optional
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace ropekit::python::dlpack
