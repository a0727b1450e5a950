#include "sampling/batch.h"
#include "sampling/gather.h"
#include "sampling/sorted_plan.h"

namespace edgefuse::sampling {

// A refusal stays in this library's copy of the runtime, so PyTorch's next launch does not see it.
void run(const LockPages& call, const Runtime& runtime) {
  enter(runtime);
  if (call.bytes == 0) {
    cudaDeviceSynchronize();  // a gather may still be reading
    *call.is_done = cudaHostUnregister(call.start) == cudaSuccess;
  } else {
    int keeps_address = 0;
    check(cudaDeviceGetAttribute(&keeps_address, cudaDevAttrCanUseHostPointerForRegisteredMem,
                                 runtime.device));
    const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    *call.is_done = keeps_address && cudaHostRegister(call.start, call.bytes, flags) == cudaSuccess;
  }
  cudaGetLastError();
}

}  // namespace edgefuse::sampling
