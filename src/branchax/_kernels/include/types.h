// The element types, by their sizes.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

#ifdef __CUDACC__
#define INLINE __forceinline__
#define COPY_BYTES memcpy
#else
#define INLINE inline __attribute__((always_inline))
#define COPY_BYTES __builtin_memcpy
#endif

template <int BYTES> struct Integers;
template <> struct Integers<1> { using Signed = i8; using Unsigned = u8; using Wide = u32; };
template <> struct Integers<2> { using Signed = i16; using Unsigned = u16; using Wide = u32; };
template <> struct Integers<4> { using Signed = i32; using Unsigned = u32; using Wide = u32; };
template <> struct Integers<8> { using Signed = i64; using Unsigned = u64; using Wide = u64; };
template <class T> using Signed = typename Integers<sizeof(T)>::Signed;
template <class T> using Unsigned = typename Integers<sizeof(T)>::Unsigned;
// Arithmetic in this type wraps round. C++ would do that of a narrower one in a signed int.
template <class T> using Wide = typename Integers<sizeof(T)>::Wide;

template <class T> constexpr int BITS = 8 * sizeof(T);
template <class T> constexpr bool IS_BOOL = T(2) == T(1);
template <class T> constexpr bool IS_FLOAT = !IS_BOOL<T> && T(0.5) != T(0);
template <class T> constexpr bool IS_SIGNED = T(-1) < T(0);

template <class To, class From> INLINE To bit_cast(From x) {
  To y;
  COPY_BYTES(&y, &x, sizeof y);
  return y;
}

// Element `offset` of some memory, read as another type.
template <class T> INLINE T load_bits(const void* start, i64 offset) {
  T y;
  COPY_BYTES(&y, (const char*)start + offset * sizeof y, sizeof y);
  return y;
}

// Drops the last `count` bits, rounding to the nearest, and to the even one in a tie.
template <class T> INLINE T round_off(T bits, int count) {
  return (bits + (T(1) << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

struct bf16 {
  u16 bits;
  bf16() = default;
  INLINE explicit bf16(f32 x) {
    u32 wide = bit_cast<u32>(x);
    bits = x != x ? (wide >> 16 & 0x8000) | 0x7fc0 : round_off(wide, 16);
  }
  INLINE operator f32() const { return bit_cast<f32>(u32(bits) << 16); }
};

struct f16 {
  u16 bits;
  f16() = default;
  INLINE explicit f16(f32 x) {
    u32 size = bit_cast<u32>(x) & 0x7fffffff;
    // In a sum with 0.5, a float's last place is worth 2^-24: that of a subnormal half.
    u32 subnormal = bit_cast<u32>(bit_cast<f32>(size) + 0.5f) - bit_cast<u32>(0.5f);
    u32 finite = size < (113u << 23) ? subnormal : round_off(size - (112u << 23), 13);
    bits = (bit_cast<u32>(x) >> 16 & 0x8000) | (x != x ? 0x7e00 : finite < 0x7c00 ? finite : 0x7c00);
  }
  INLINE operator f32() const {
    u32 size = bits & 0x7fff;
    u32 normal = (size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23);
    u32 wide = size < 0x400 ? bit_cast<u32>(f32(i32(size)) * 0x1p-24f) : normal;
    return bit_cast<f32>(u32(bits & 0x8000) << 16 | wide);
  }
};
