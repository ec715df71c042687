// The handler through which XLA runs a GPU's source on a CPU. It follows that source.
// Its buffers are the numbers of blocks and threads, and then those of `lanes`.

#include <pthread.h>

#include "xla/ffi/api/c_api.h"

static pthread_mutex_t card = PTHREAD_MUTEX_INITIALIZER;
static void* buffers[NUM_BUFFERS + 2];

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version.major_version = XLA_FFI_API_MAJOR;
    metadata->api_version.minor_version = XLA_FFI_API_MINOR;
    metadata->traits = 0;
    return nullptr;
  }
  pthread_mutex_lock(&card);
  for (int k = 0, num_args = frame->args.size; k < NUM_BUFFERS + 2; k++) {
    void* buffer = k < num_args ? frame->args.args[k] : frame->rets.rets[k - num_args];
    buffers[k] = ((XLA_FFI_Buffer*)buffer)->data;
  }
  auto* workspaces = (XLA_FFI_Buffer*)frame->rets.rets[frame->rets.size - 1];
  __builtin_memset(workspaces->data, 0xa5, workspaces->dims[0] * workspaces->dims[1]);
  const int* sizes = (const int*)buffers[0];
  bool agree = fake::launch(sizes[0], sizes[1], TEAM > 1, [] { CALL_LANES(buffers + 1); });
  pthread_mutex_unlock(&card);
  XLA_FFI_Error_Create_Args error = {
      XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, "A warp's threads parted ways.",
      XLA_FFI_Error_Code_INTERNAL};
  return agree ? nullptr : frame->api->XLA_FFI_Error_Create(&error);
}
