// An array whose values are stored in the narrower of two types if they all fit.
#pragma once

#include <cstdint>

namespace batch_rl {

template <typename Narrow, typename Wide>
struct Column {
  const void* data;
  int64_t value_bytes;

  Wide operator[](int64_t i) const {
    if (value_bytes == sizeof(Narrow)) return static_cast<const Narrow*>(data)[i];
    return static_cast<const Wide*>(data)[i];
  }
};

}  // namespace batch_rl
