#include "ffi/host_copy.h"

#include <map>
#include <mutex>

#include "kernels/runtime/context.h"

namespace fb {

cudaStream_t CopyStream(int device) {
  static std::mutex mutex;
  static std::map<int, cudaStream_t> streams;
  Check(cudaSetDevice(device), "cudaSetDevice");
  const std::scoped_lock lock(mutex);
  cudaStream_t& stream = streams[device];
  if (!stream) Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "Making a stream");
  return stream;
}

void CopyToHost(int device, void* to, const void* from, size_t bytes) {
  const cudaStream_t stream = CopyStream(device);
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "Copying a result");
  Check(cudaStreamSynchronize(stream), "Waiting for a result");
}

}  // namespace fb
