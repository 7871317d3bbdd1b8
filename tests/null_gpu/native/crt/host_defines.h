// CUDA's headers want this one, which comes with the compiler and not with torch's wheels.
#pragma once

#define __host__
#define __device__
#define __global__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __inline__ inline
#define __forceinline__ inline
#define __annotate__(a)
#define __location__(a)
#define CUDARTAPI
#define CUDARTAPI_CDECL
