// The handler that XLA calls. It shares the lanes among the threads of XLA's pool.
//
// The calling thread takes lanes like any helper, and then waits only for lanes that are running.
// So a busy pool costs speed, and can never block a call. A helper may start after the call has
// returned, which is why the job is on the heap, and is freed by whoever leaves it last.

#include <sched.h>
#include <time.h>

#include "xla/ffi/api/c_api.h"

namespace {

using kernel::i64;

constexpr i64 WORTH_A_HELPER = 100000;  // In nanoseconds of work. Waking a thread takes tens of us.
i64 nanoseconds_a_lane = WORTH_A_HELPER;  // As measured in the last call.

struct Job {
  void* buffers[NUM_BUFFERS];
  i64 count, chunk, taken, finished, users;
};

i64 increase(i64& counter, i64 amount) { return __atomic_fetch_add(&counter, amount, __ATOMIC_ACQ_REL); }

i64 now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * i64(1000000000) + time.tv_nsec;
}

// Runs lanes until none is left. Returns how many it ran, or -1 if it got no memory to run them in.
i64 work(Job& job) {
  char* memory = WORKSPACE_BYTES ? (char*)__builtin_malloc(WORKSPACE_BYTES + 64) : nullptr;
  if (WORKSPACE_BYTES && !memory) return -1;
  char* workspace = (char*)((kernel::u64(memory) + 63) / 64 * 64);
  i64 done = 0;
  for (i64 start; (start = increase(job.taken, job.chunk)) < job.count;) {
    i64 stop = kernel::minimum(start + job.chunk, job.count);
    for (i64 lane = start; lane < stop; lane++) kernel::run_lane(lane, 0, workspace, job.buffers);
    increase(job.finished, stop - start), done += stop - start;
  }
  __builtin_free(memory);
  return done;
}

void leave(Job* job) { if (increase(job->users, -1) == 1) __builtin_free(job); }
void help(void* job) { work(*(Job*)job), leave((Job*)job); }

bool succeeded(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args destroy = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api->XLA_FFI_Error_Destroy(&destroy);
  return !error;
}

void start_helpers(XLA_FFI_CallFrame* frame, Job* job) {
  i64 total = job->count * __atomic_load_n(&nanoseconds_a_lane, __ATOMIC_RELAXED);
  i64 wanted = kernel::minimum(job->count, total / WORTH_A_HELPER + 1);
  int64_t available = 1;
  XLA_FFI_ThreadPool_NumThreads_Args ask = {
      XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx, &available};
  if (wanted < 2 || !succeeded(frame->api, frame->api->XLA_FFI_ThreadPool_NumThreads(&ask))) return;
  i64 threads = kernel::clamp(i64(1), wanted, i64(available));
  job->chunk = job->count / (16 * threads + 1) + 1;
  XLA_FFI_ThreadPool_Schedule_Args task = {
      XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, help, job};
  for (i64 helper = 1; helper < threads; helper++) {
    increase(job->users, 1);
    if (!succeeded(frame->api, frame->api->XLA_FFI_ThreadPool_Schedule(&task))) increase(job->users, -1);
  }
}

XLA_FFI_Error* out_of_memory(const XLA_FFI_Api* api) {
  XLA_FFI_Error_Create_Args error = {
      XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, "Out of memory for a lane kernel's workspace.",
      XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return api->XLA_FFI_Error_Create(&error);
}

}  // namespace

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version.major_version = XLA_FFI_API_MAJOR;
    metadata->api_version.minor_version = XLA_FFI_API_MINOR;
    metadata->traits = 0;
    return nullptr;
  }
  Job* job = (Job*)__builtin_calloc(1, sizeof(Job));
  if (!job) return out_of_memory(frame->api);
  for (i64 k = 0, num_args = frame->args.size; k < NUM_BUFFERS; k++) {
    void* buffer = k < num_args ? frame->args.args[k] : frame->rets.rets[k - num_args];
    job->buffers[k] = ((XLA_FFI_Buffer*)buffer)->data;
  }
  job->count = job->users = 1;
  for (int axis = 0; axis < GRID_RANK; axis++) job->count *= ((const int*)job->buffers[0])[axis];
  job->chunk = job->count;
  start_helpers(frame, job);

  i64 start = now(), done = work(*job);
  if (done > 0) __atomic_store_n(&nanoseconds_a_lane, (now() - start) / done, __ATOMIC_RELAXED);
  // Without memory, this thread gives up the lanes that nobody has taken.
  i64 taken = done < 0 ? kernel::minimum(increase(job->taken, job->count), job->count) : job->count;
  for (int tries = 0; increase(job->finished, 0) < taken; tries++) {
    timespec pause = {0, 50000};
    tries < 1000 ? sched_yield() : nanosleep(&pause, nullptr);
  }
  bool is_complete = taken == job->count;
  leave(job);
  return is_complete ? nullptr : out_of_memory(frame->api);
}
