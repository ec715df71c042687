// What a lane's code needs from a CPU. The C library's headers would double the time to compile it.

#define CONSTANT static const
#define LANE_FUNCTION static
INLINE void barrier() {}

// Returns 0, which the compiler cannot know. Added to an index, it hides the index's range: where
// GCC 12 can tell that one is 0 or 1, its vectorised gather reads at 0 or -1.
INLINE i32 hidden_zero() {
  i32 zero = 0;
  asm("" : "+r"(zero));
  return zero;
}

#define FROM_LIBM(name) \
  INLINE f32 name(f32 x) { return __builtin_##name##f(x); } \
  INLINE f64 name(f64 x) { return __builtin_##name(x); }
FROM_LIBM(cbrt) FROM_LIBM(ceil) FROM_LIBM(cos) FROM_LIBM(expm1) FROM_LIBM(fabs) FROM_LIBM(floor)
FROM_LIBM(rint) FROM_LIBM(round) FROM_LIBM(sin) FROM_LIBM(sqrt) FROM_LIBM(tan)
FROM_LIBM(exp2) FROM_LIBM(log2)

#define BINARY_FROM_LIBM(name) \
  INLINE f32 name(f32 x, f32 y) { return __builtin_##name##f(x, y); } \
  INLINE f64 name(f64 x, f64 y) { return __builtin_##name(x, y); }
BINARY_FROM_LIBM(atan2) BINARY_FROM_LIBM(copysign) BINARY_FROM_LIBM(fmod) BINARY_FROM_LIBM(pow)

INLINE f64 exp(f64 x) { return __builtin_exp(x); }
INLINE f64 log(f64 x) { return __builtin_log(x); }
INLINE f64 log1p(f64 x) { return __builtin_log1p(x); }
INLINE f64 tanh(f64 x) { return __builtin_tanh(x); }
INLINE i32 count_ones(u64 x) { return __builtin_popcountll(x); }
INLINE i32 leading_zeros(u64 x) { return x ? __builtin_clzll(x) : 64; }

// The functions of networks and softmaxes have no calls or branches, so that their loops vectorise.
// The polynomials' coefficients are those of the Cephes library. Each is good to three ulps.

constexpr f32 LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

INLINE f32 power_of_two(i32 exponent) { return bit_cast<f32>(u32(exponent + 127) << 23); }

// Returns exp(r) - 1, for |r| up to ln(2) / 2.
INLINE f32 small_expm1(f32 r) {
  f32 square = r * r;
  f32 high = (1.9875691500e-4f * r + 1.3981999507e-3f) * square + (8.3334519073e-3f * r + 4.1665795894e-2f);
  return (high * square + (1.6666665459e-1f * r + 5.0000001201e-1f)) * square + r;
}

INLINE f32 exp(f32 x) {
  f32 bounded = x > -104.f ? x : -104.f;
  bounded = bounded < 89.f ? bounded : 89.f;
  f32 n = rint(bounded * 1.44269504f);
  f32 series = small_expm1(bounded - n * LN2_HIGH - n * LN2_LOW) + 1.f;
  // In two factors, since 2^n alone can be out of range when the product is not.
  i32 half = i32(n) >> 1;
  f32 y = series * power_of_two(half) * power_of_two(i32(n) - half);
  return x != x ? x : y;
}

INLINE f32 log(f32 x) {
  // x = 2^n * (1 + r), with 1 + r between the square roots of 1/2 and 2.
  i32 n = i32(bit_cast<u32>(x) - 0x3f3504f3) >> 23;
  f32 r = bit_cast<f32>(bit_cast<u32>(x) - (u32(n) << 23)) - 1.f, square = r * r;
  f32 high = (7.0376836292e-2f * r - 1.1514610310e-1f) * r + 1.1676998740e-1f;
  f32 middle = (-1.2420140846e-1f * r + 1.4249322787e-1f) * r - 1.6668057665e-1f;
  f32 low = (2.0000714765e-1f * r - 2.4999993993e-1f) * r + 3.3333331174e-1f;
  f32 cube = square * r, series = ((high * cube + middle) * cube + low) * cube;
  f32 y = r + (series + f32(n) * LN2_LOW - 0.5f * square) + f32(n) * LN2_HIGH;
  y = x < 0x1p-126f ? -__builtin_inff() : y;  // XLA takes subnormals for zero.
  y = x < 0.f ? __builtin_nanf("") : y;
  return x < __builtin_inff() ? y : x;
}

INLINE f32 log1p(f32 x) {
  // The second term puts back what the sum has rounded off.
  f32 sum = 1.f + x, y = log(sum), corrected = y + (x - (sum - 1.f)) / sum;
  y = fabs(y) < __builtin_inff() ? corrected : y;
  return sum == 1.f ? x : y;
}

INLINE f32 tanh(f32 x) {
  // With m = exp(2|x|) - 1, it is m / (m + 2). Adding 1.5 * 2^23 rounds, into a float's last bits.
  f32 y = 2.f * fabs(x);
  y = y > 20.f ? 20.f : y;
  f32 shifted = y * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  f32 power = bit_cast<f32>((bit_cast<u32>(shifted) + 127) << 23);
  f32 m = power * small_expm1(y - n * LN2_HIGH - n * LN2_LOW) + (power - 1.f);
  return copysign(m / (m + 2.f), x);
}
