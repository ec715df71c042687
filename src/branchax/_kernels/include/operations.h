// StableHLO's operations on scalars, with XLA's meaning wherever C++ has another or none.

template <class T> INLINE T select(bool mask, T x, T y) { return mask ? x : y; }

template <class T> INLINE T add(T x, T y) {
  if constexpr (IS_FLOAT<T>) return x + y;
  else return T(Wide<T>(x) + Wide<T>(y));
}

template <class T> INLINE T subtract(T x, T y) {
  if constexpr (IS_FLOAT<T>) return x - y;
  else return T(Wide<T>(x) - Wide<T>(y));
}

template <class T> INLINE T multiply(T x, T y) {
  if constexpr (IS_FLOAT<T>) return x * y;
  else return T(Wide<T>(x) * Wide<T>(y));
}

template <class T> INLINE T negate(T x) {
  if constexpr (IS_FLOAT<T>) return -x;
  else return subtract(T(0), x);
}

template <class T> INLINE T abs(T x) {
  if constexpr (IS_FLOAT<T>) return fabs(x);
  else return x < 0 ? negate(x) : x;
}

// An integer divided by zero has all its bits set, and is its own remainder.
template <class T> INLINE T divide(T x, T y) {
  if constexpr (IS_FLOAT<T>) return x / y;
  else return y == 0 ? T(-1) : IS_SIGNED<T> && y == T(-1) ? negate(x) : T(x / y);
}

template <class T> INLINE T remainder(T x, T y) {
  if constexpr (IS_FLOAT<T>) return fmod(x, y);
  else return y == 0 ? x : IS_SIGNED<T> && y == T(-1) ? T(0) : T(x % y);
}

template <class T> INLINE T power(T x, T y) {
  if constexpr (IS_FLOAT<T>) return pow(x, y);
  else {
    T result = y >= 0 || abs(x) == 1;
    for (Wide<T> rest = Unsigned<T>(y); rest; rest >>= 1, x = multiply(x, x))
      result = rest & 1 ? multiply(result, x) : result;
    return result;
  }
}

template <class T> INLINE T rsqrt(T x) { return T(1) / sqrt(x); }
template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
template <class T> INLINE bool is_finite(T x) { return x - x == 0; }

// Of floats, a NaN wins, and -0 is below +0: the two selections differ only in that sign bit.
template <class T> INLINE T maximum(T x, T y) {
  T one = x > y ? x : y, other = y > x ? y : x;
  if constexpr (!IS_FLOAT<T>) return one;
  else {
    T larger = bit_cast<T>(bit_cast<Unsigned<T>>(one) & bit_cast<Unsigned<T>>(other));
    return (x != x) | (y != y) ? x + y : larger;
  }
}

// A NaN stays one when bits are added to it.
template <class T> INLINE T minimum(T x, T y) {
  T one = x < y ? x : y, other = y < x ? y : x;
  if constexpr (!IS_FLOAT<T>) return one;
  else return bit_cast<T>(bit_cast<Unsigned<T>>(one) | bit_cast<Unsigned<T>>(other));
}

template <class T> INLINE T clamp(T low, T x, T high) { return minimum(maximum(x, low), high); }

template <class T> INLINE T bit_and(T x, T y) { return x & y; }
template <class T> INLINE T bit_or(T x, T y) { return x | y; }
template <class T> INLINE T bit_xor(T x, T y) { return x ^ y; }
template <class T> INLINE T bit_not(T x) { return ~x; }
INLINE bool bit_not(bool x) { return !x; }
template <class T> INLINE T popcnt(T x) { return count_ones(Unsigned<T>(x)); }
template <class T> INLINE T count_leading_zeros(T x) {
  return leading_zeros(Unsigned<T>(x)) - (64 - BITS<T>);
}

// A shift by a negative count, or by a type's width or more, shifts every bit out.
template <class T> INLINE T shift_left(T x, T count) {
  return Unsigned<T>(count) < BITS<T> ? T(Wide<T>(x) << count) : T(0);
}

template <class T> INLINE T shift_right_logical(T x, T count) {
  return Unsigned<T>(count) < BITS<T> ? T(Unsigned<T>(x) >> count) : T(0);
}

template <class T> INLINE T shift_right_arithmetic(T x, T count) {
  return T(Signed<T>(x) >> (Unsigned<T>(count) < BITS<T> ? int(count) : BITS<T> - 1));
}

// A float beyond an integer type's range becomes the nearest limit, and a NaN becomes 0.
template <class To, class From> INLINE To saturate(From x) {
  constexpr To HIGH = To(~u64(0) >> (64 - BITS<To> + IS_SIGNED<To>)), LOW = To(~HIGH);
  return x != x ? To(0) : x <= From(LOW) ? LOW : x >= From(HIGH) ? HIGH : To(x);
}

template <class T> INLINE T reduce_precision(T x, int exponent_bits, int mantissa_bits) {
  constexpr int MANTISSA = sizeof(T) == 4 ? 23 : 52, EXPONENT = BITS<T> - 1 - MANTISSA;
  Unsigned<T> size = bit_cast<Unsigned<T>>(fabs(x));
  if (int dropped = MANTISSA - mantissa_bits; dropped > 0) size = round_off(size, dropped) << dropped;
  if (exponent_bits < EXPONENT) {
    int exponent = int(size >> MANTISSA) - ((1 << (EXPONENT - 1)) - 1);
    int limit = (1 << (exponent_bits - 1)) - 1;
    if (exponent > limit) size = ((Unsigned<T>(1) << EXPONENT) - 1) << MANTISSA;
    if (exponent <= -limit) size = 0;
  }
  return x != x ? x : copysign(bit_cast<T>(size), x);
}

// Returns an integer that orders as `x` does, in -NaN < -inf < -0 < +0 < +inf < +NaN.
template <class T> INLINE auto ordered_bits(T x) {
  Signed<T> bits = bit_cast<Signed<T>>(x);
  return Signed<T>(bits < 0 ? bits ^ (Unsigned<T>(-1) >> 1) : bits);
}

template <class T> INLINE T total_order(T x) { return x; }
INLINE i16 total_order(bf16 x) { return ordered_bits(x); }
INLINE i16 total_order(f16 x) { return ordered_bits(x); }
INLINE i32 total_order(f32 x) { return ordered_bits(x); }
INLINE i64 total_order(f64 x) { return ordered_bits(x); }

// A key that is larger for a larger element of up to 32 bits, and then for an earlier position.
template <class T> INLINE i64 rank_key(T x, i32 position) {
  return i64(total_order(x)) * (i64(1) << 31) + (0x7fffffff - 1 - position);
}
INLINE i32 position_in_key(i64 key) { return 0x7fffffff - 1 - i32(key & 0x7fffffff); }

template <class T> INLINE bool is_in_range(T index, i32 most) { return u64(index) <= u64(most); }

template <class T> INLINE i32 clamp_index(T index, i32 most) {
  Wide<T> size = index < 0 ? 0 : index;
  return size < Wide<T>(most) ? size : most;
}

// Returns a lane's row in an array that has only the grid's axes whose bits are set in `axes`.
INLINE i64 row_of(i64 lane, const i32* grid, u32 axes) {
  i64 row = 0, stride = 1;
  for (int axis = GRID_RANK - 1; axis >= 0; lane /= grid[axis--])
    if (axes >> axis & 1) row += lane % grid[axis] * stride, stride *= grid[axis];
  return row;
}

// Returns the stable order of `count` items, in one half of `memory`. A merge puts each item at its
// own rank plus its rank in the other run, so a team can share the items.
template <class Less> INLINE i32* merge_sort(i32* memory, i32 count, i32 member, i32 team, Less less) {
  i32 *order = memory, *merged = memory + count;
  if (team > 1) barrier();
  for (i32 i = member; i < count; i += team) order[i] = merged[i] = i;
  for (i32 run = 1; run < count; run *= 2) {
    if (team > 1) barrier();
    for (i32 i = member; i < count; i += team) {
      bool is_left = !(i & run);
      i32 start = i & -run, other = minimum(start ^ run, count), item = order[i];
      i32 low = other, high = minimum(other + run, count);
      while (low < high) {
        i32 middle = low + (high - low) / 2, rival = order[middle];
        if (less(is_left ? rival : item, is_left ? item : rival) == is_left) low = middle + 1;
        else high = middle;
      }
      merged[(start & ~run) + (i - start) + (low - other)] = item;
    }
    i32* spare = order;
    order = merged, merged = spare;
  }
  if (team > 1) barrier();
  return order;
}
