// Copies a result to the host as soon as it is ready.
//
// JAX learns that through a chain of threads that wake each other, which can take longer than a
// small model does. Here the caller's own thread waits, as CUDA's synchronising calls do.
#pragma once

#include <cuda_runtime_api.h>

namespace fb {

// A stream of that device for those copies, which lasts as long as the process.
cudaStream_t CopyStream(int device);

// Copies once the CopyStream gets there, and waits for that.
void CopyToHost(int device, void* to, const void* from, size_t bytes);

}  // namespace fb
