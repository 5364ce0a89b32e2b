/* As much of libcudart's interface as the tests use, so that they build without a toolkit. */
#pragma once
#include <stddef.h>

#define MIB ((size_t)1 << 20)
#define LEGACY ((void *)1)
#define PER_THREAD ((void *)2)

enum { UP = 1, DOWN = 2, ON_DEVICE = 3, EITHER = 4 };
enum { PORTABLE = 1, MAPPED = 2, WRITE_COMBINED = 4 };

struct attributes {
    int type, device;
    void *device_pointer, *host_pointer;
    long reserved[8];
};

int cudaRuntimeGetVersion(int *version);
int cudaGetLastError(void);
int cudaPeekAtLastError(void);
int cudaDeviceSynchronize(void);
int cudaDeviceReset(void);

int cudaMalloc(void **place, size_t bytes);
int cudaFree(void *address);
int cudaMemset(void *address, int value, size_t bytes);
int cudaMemcpy(void *to, const void *from, size_t bytes, int kind);
int cudaMemcpy_ptds(void *to, const void *from, size_t bytes, int kind);
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream);
int cudaMemcpyAsync_ptsz(void *to, const void *from, size_t bytes, int kind, void *stream);

int cudaHostAlloc(void **place, size_t bytes, unsigned flags);
int cudaMallocHost(void **place, size_t bytes);
int cudaFreeHost(void *address);
int cudaHostRegister(void *address, size_t bytes, unsigned flags);
int cudaHostUnregister(void *address);
int cudaHostGetFlags(unsigned *flags, void *address);
int cudaHostGetDevicePointer(void **place, void *address, unsigned flags);
int cudaPointerGetAttributes(struct attributes *found, const void *address);

int cudaStreamCreateWithFlags(void **stream, unsigned flags);
int cudaStreamSynchronize(void *stream);
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument);
int cudaStreamBeginCapture(void *stream, int mode);
int cudaStreamEndCapture(void *stream, void **graph);
int cudaGraphInstantiateWithFlags(void **runnable, void *graph, unsigned long long flags);
int cudaGraphLaunch(void *runnable, void *stream);
