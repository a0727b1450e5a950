// The loops of prefix.h, for the device that is being compiled for.
#pragma once

#ifdef __CUDACC__
#include "sampling/cuda_loops.cuh"
#else
#include "sampling/cpu_loops.h"
#endif
