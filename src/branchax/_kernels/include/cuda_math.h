// What a lane's code needs from a GPU, beyond the functions that CUDA has built in.

#define CONSTANT __device__ const
#define LANE_FUNCTION INLINE
INLINE void barrier() { if (TEAM > 1) __syncwarp(); }
INLINE i32 hidden_zero() { return 0; }

// Returns the `x` of another thread in the warp. All of its threads must call this together.
template <class T> INLINE T exchange(T x, i32 member) {
  return bit_cast<T>(Unsigned<T>(__shfl_sync(~0u, Wide<T>(bit_cast<Unsigned<T>>(x)), member)));
}

INLINE i32 count_ones(u64 x) { return __popcll(x); }
INLINE i32 leading_zeros(u64 x) { return __clzll(x); }
