// Gives each lane a thread, or a block of one warp. All the lanes' workspaces come last.

extern "C" __global__ void lanes(PARAMETERS, char* workspaces) {
  void* buffers[] = {BUFFERS};
  long long count = 1, lane = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / TEAM;
  for (int axis = 0; axis < GRID_RANK; axis++) count *= ((const int*)buffers[0])[axis];
  if (lane < count)
    kernel::run_lane(lane, threadIdx.x % TEAM, workspaces + lane * WORKSPACE_BYTES, buffers);
}
