#include "sampling/batch.h"
#include "sampling/gather.h"
#include "sampling/sorted_plan.h"

namespace edgefuse::sampling {

// The CPU reads any host memory.
void run(const LockPages& call, const Runtime&) { *call.is_done = true; }

}  // namespace edgefuse::sampling
