// A C library that uses CUDA, and relies on cuda-pinned-sys to link it.

#include <cuda_runtime.h>

int header_version(void) { return CUDART_VERSION; }

cudaError_t count_devices(int *count) { return cudaGetDeviceCount(count); }

cudaError_t upload(void *device, const void *host, size_t bytes, cudaStream_t stream) {
    return cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream);
}
