// Compiles the kernels once for each instruction set, and picks one at run time.
#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/kernels.h"
#include "kernels/minifloat.h"

// The kernels keep vectors in arrays, which sets without a fixed width forbid; Arm uses NEON.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#define HWY_TARGET_INCLUDE "kernels/simd.cc"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
// clang-format on

#undef TENSORHAUL_HAS_AVX2
#define TENSORHAUL_HAS_AVX2 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2)

HWY_BEFORE_NAMESPACE();
namespace tensorhaul::kernels {
namespace HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

const Kernels* TargetKernels() { return &ScalarKernels(); }

#else

namespace hn = hwy::HWY_NAMESPACE;

template <typename D>
HWY_INLINE hn::Vec<D> LoadBytes(D d, const std::byte* from) {
  const hn::Repartition<uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}

template <typename D>
HWY_INLINE void StoreBytes(hn::Vec<D> v, D /*d*/, std::byte* to) {
  const hn::Repartition<uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, reinterpret_cast<uint8_t*>(to));
}

// `to` must be aligned to the vector.
template <typename D>
HWY_INLINE void StreamBytes(hn::Vec<D> v, D /*d*/, std::byte* to) {
  const hn::Repartition<uint32_t, D> words;
  hn::Stream(hn::BitCast(words, v), words, reinterpret_cast<uint32_t*>(to));
}

#include "kernels/floats-inl.h"
// These use the vector types of the one above.
#include "kernels/extent-inl.h"
#include "kernels/fields-inl.h"
#include "kernels/moves-inl.h"
#include "kernels/products-inl.h"
#include "kernels/tables-inl.h"

void Fence() { hwy::FlushStream(); }

const Kernels* TargetKernels() {
  static const Kernels kernels{hwy::TargetName(HWY_TARGET),
                               Widen,
                               Narrow,
                               Scale,
                               ExpandE4m3,
                               LookupNibbles,
                               ExpandE2m1,
                               Transpose,
                               CopyRows,
                               Fence,
                               Dequantize,
                               UnpackRow,
                               UnpackAcross,
                               SplitPlanes,
                               LargestMagnitude,
                               QuantizeE4m3,
                               AddProduct,
                               ExtentOf};
  return &kernels;
}

#endif

}  // namespace
}  // namespace HWY_NAMESPACE
}  // namespace tensorhaul::kernels
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorhaul::kernels {

HWY_EXPORT(TargetKernels);

const Kernels& DispatchKernels() { return *HWY_DYNAMIC_DISPATCH(TargetKernels)(); }

}  // namespace tensorhaul::kernels
#endif
