/* Stands in for libcuda.so.1 or, with VERSION defined, for a libcudart over it.
 *
 * A copy is done by the time its call returns. A host function is put off until a call has to wait
 * for it, so that a missing wait shows. The host cannot touch device addresses. With STAND_IN_FAILS
 * set, the driver's own copies fail where they reach 20 MiB into an allocation. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cuda.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-function"

#define ARENA (1024 * MIB)
#define REGIONS 256
#define PRIMARY ((void *)0x100)

enum { INVALID = 1, NO_MEMORY = 2, FORKED = 3, NO_CONTEXT = 201, IN_CAPTURE = 900, SPOILED = 901 };
enum { UNUSED, ALLOCATED, DEVICE, REGISTERED };

struct region {
    char *start;
    size_t bytes;
    int kind;
    unsigned flags;
};

/* The driver holds these for every libcudart. */
extern struct state {
    pthread_mutex_t lock;
    pid_t owner;
    struct region regions[REGIONS];
    char *arena;
    size_t used, handles, dead_handles, resets;
    void (*function)(void *), *argument;
    void *capturing;
    int is_global, is_spoiled;
    struct { void *to; const void *from; size_t bytes; } captured;
} gpu;
extern _Thread_local struct thread {
    void *contexts[16];
    int depth, mode;
} thread;

#define CURRENT thread.contexts[thread.depth]

static void unlock(int *unused) { pthread_mutex_unlock(&gpu.lock); }

#define ENTER                                           \
    if (gpu.owner && gpu.owner != getpid()) return FORKED; \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&gpu.lock); \
    gpu.owner = getpid();

static struct region *overlapping(const void *address, size_t bytes) {
    uintptr_t start = (uintptr_t)address;
    for (struct region *one = gpu.regions; one < gpu.regions + REGIONS; one++)
        if (one->kind && start < (uintptr_t)one->start + one->bytes && (uintptr_t)one->start < start + bytes)
            return one;
    return NULL;
}

/* Where the host finds a range, or null if it runs out of the region that it starts in. */
static char *reach(const void *address, size_t bytes) {
    struct region *one = overlapping(address, 1);
    if (one && bytes > one->bytes - ((char *)address - one->start)) return NULL;
    return (char *)address + (one && one->kind == DEVICE ? ARENA : 0);
}

static int finish(void) {
    if (gpu.function) gpu.function(gpu.argument);
    gpu.function = NULL;
    return 0;
}

static int move(void *to, const void *from, size_t bytes) {
    if (!(to = reach(to, bytes)) || !(from = reach(from, bytes))) return INVALID;
    finish();
    memmove(to, from, bytes);
    return 0;
}

static int launch(void (*function)(void *), void *argument) {
    finish();
    return gpu.function = function, gpu.argument = argument, 0;
}

static int spoil_if(int is_refused) { return is_refused ? (gpu.is_spoiled = 1, IN_CAPTURE) : 0; }

/* A stream or an event from before a reset can crash a real driver. */
static int use(void *handle) {
    if ((size_t)handle - 0x1000 < gpu.dead_handles) abort();
    return 0;
}

static int is_captured(void *stream) { return use(stream), stream && stream == gpu.capturing; }
static int unsafe_call(void) { return spoil_if(gpu.capturing && gpu.is_global && thread.mode != 2); }
static int handle(void **place) { return *place = (void *)(0x1000 + gpu.handles++), 0; }

#define UNSUPPORTED(name) int name(void) { return 801; }

#ifndef VERSION

struct state gpu = {.lock = PTHREAD_MUTEX_INITIALIZER};
_Thread_local struct thread thread;

#define CALL(name, parameters, result) int name parameters { ENTER return (result); }

static int range(size_t *value, int which, void *address) {
    struct region *one = overlapping(address, 1);
    if (!one || (which != 11 && which != 12)) return INVALID;
    return *value = which == 11 ? (size_t)one->start : one->bytes, 0;
}

static int fails(char *device, size_t bytes) {
    struct region *one = overlapping(device, 1);
    return getenv("STAND_IN_FAILS") && one && (size_t)(one->start + 20 * MIB - device) < bytes;
}

static int exchange(int *mode) {
    int old = thread.mode;
    return thread.mode = *mode, *mode = old, 0;
}

CALL(cuInit, (int flags), 0)
CALL(cuDeviceGet, (int *device, int ordinal), (*device = 0, ordinal ? 101 : 0))
CALL(cuDeviceGetName, (char *name), (strcpy(name, "stand-in"), 0))
CALL(cuDeviceGetAttribute, (int *value), (*value = 512, 0))
CALL(cuDeviceTotalMem_v2, (size_t *bytes), (*bytes = ARENA, 0))
CALL(cuDevicePrimaryCtxGetState, (int device, int *flags, int *is_active), (*flags = 0, *is_active = 1, 0))
CALL(cuDevicePrimaryCtxRetain, (void **context), (*context = PRIMARY, 0))
CALL(cuDevicePrimaryCtxRelease_v2, (void), 0)
CALL(cuCtxCreate_v2, (void **context), (handle(context), thread.contexts[++thread.depth] = *context, 0))
CALL(cuCtxDestroy_v2, (void), 0)
CALL(cuCtxGetCurrent, (void **context), (*context = CURRENT, 0))
CALL(cuCtxGetDevice, (int *device), (*device = 0, CURRENT ? 0 : NO_CONTEXT))
CALL(cuCtxGetId, (void *context, size_t *id), (*id = (size_t)context + (gpu.resets << 32), 0))
CALL(cuCtxPushCurrent_v2, (void *context), (thread.contexts[++thread.depth] = context, 0))
CALL(cuCtxPopCurrent_v2, (void **context), (*context = thread.contexts[thread.depth--], 0))
CALL(cuCtxSynchronize, (void), spoil_if(!!gpu.capturing) ?: finish())
CALL(cuThreadExchangeStreamCaptureMode, (int *mode), exchange(mode))
CALL(cuPointerGetAttribute, (size_t *value, int which, void *address), range(value, which, address))
CALL(cuStreamGetCtx, (void *stream, void **context), (*context = PRIMARY, 0))
CALL(cuStreamIsCapturing, (void *stream, int *state), (*state = is_captured(stream), 0))
CALL(cuStreamSynchronize, (void *stream), spoil_if(is_captured(stream)) ?: unsafe_call() ?: finish())
CALL(cuLaunchHostFunc, (void *stream, void (*function)(void *), void *argument), launch(function, argument))
CALL(cuEventQuery, (void *event), use(event) ?: unsafe_call() ?: finish())
CALL(cuMemcpyHtoDAsync_v2, (void *to, void *from, size_t bytes, void *stream),
     spoil_if(is_captured(stream)) ?: fails(to, bytes) ?: move(to, from, bytes))
CALL(cuMemcpyDtoHAsync_v2, (void *to, void *from, size_t bytes, void *stream),
     spoil_if(is_captured(stream)) ?: fails(from, bytes) ?: move(to, from, bytes))

UNSUPPORTED(cuDeviceGetPCIBusId) UNSUPPORTED(cuTexObjectCreate) UNSUPPORTED(cuTexObjectDestroy)
UNSUPPORTED(cuStreamGetCaptureInfo_v2) UNSUPPORTED(cuUserObjectCreate) UNSUPPORTED(cuUserObjectRelease)
UNSUPPORTED(cuGraphRetainUserObject) UNSUPPORTED(cuModuleLoadData)
UNSUPPORTED(cuModuleGetFunction) UNSUPPORTED(cuModuleUnload) UNSUPPORTED(cuLaunchKernel)

#else

static _Thread_local int last_error;

/* Each call gives its thread a context, and leaves a failure as the last error. */
#define CALL(name, parameters, result)  \
    int name parameters {               \
        ENTER                           \
        CURRENT = CURRENT ?: PRIMARY;   \
        int status = (result);          \
        last_error = status ?: last_error; \
        return status;                  \
    }

static int add(void *start, size_t bytes, int kind, unsigned flags) {
    for (struct region *one = gpu.regions; one < gpu.regions + REGIONS; one++)
        if (!one->kind) return *one = (struct region){start, bytes, kind, flags}, 0;
    return NO_MEMORY;
}

static int drop(void *start, int kind) {
    struct region *one = overlapping(start, 1);
    if (!one || one->start != start || one->kind != kind) return INVALID;
    finish();
    if (kind == ALLOCATED) munmap(start, one->bytes);
    return one->kind = UNUSED;
}

static int allocate_device(void **place, size_t bytes) {
    if (bytes > ARENA - gpu.used) return NO_MEMORY;
    if (!gpu.arena) {
        gpu.arena = mmap(NULL, 2 * ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (mprotect(gpu.arena + ARENA, ARENA, PROT_READ | PROT_WRITE)) abort();
    }
    *place = gpu.arena + gpu.used;
    gpu.used += bytes;
    return add(*place, bytes, DEVICE, 0);
}

static int allocate(void **place, size_t bytes, unsigned flags) {
    if (!place || flags > 7) return INVALID;
    if (!bytes) return *place = NULL, 0;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NO_MEMORY : add(*place = start, bytes, ALLOCATED, flags);
}

static int enroll(void *start, size_t bytes, unsigned flags) {
    struct region *one = overlapping(start, bytes);
    if (!start || !bytes || (one && one->kind != REGISTERED)) return INVALID;
    return one ? 712 : add(start, bytes, REGISTERED, flags);
}

static struct region *pinned(const void *address) {
    struct region *one = overlapping(address, 1);
    return one && one->kind != DEVICE ? one : NULL;
}

static int locate(struct attributes *found, const void *address) {
    int is_known = !!overlapping(address, 1);
    found->type = pinned(address) ? 1 : 2 * is_known;
    found->device = is_known ? 0 : -2;
    found->device_pointer = is_known ? (void *)address : NULL;
    found->host_pointer = found->type == 2 ? NULL : (void *)address;
    return 0;
}

static int copy(void *to, const void *from, size_t bytes, int kind, void *stream) {
    if (kind > EITHER) return 21;
    if (!is_captured(stream)) return bytes ? move(to, from, bytes) : 0;
    return gpu.captured.to = to, gpu.captured.from = from, gpu.captured.bytes = bytes, 0;
}

static int reset(void) {
    for (struct region *one = gpu.regions; one < gpu.regions + REGIONS; one++)
        if (one->kind) drop(one->start, one->kind);
    return gpu.dead_handles = gpu.handles, gpu.resets++, 0;
}

int cudaRuntimeGetVersion(int *version) { return *version = VERSION * 1000, 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) {
    int error = last_error;
    return last_error = 0, error;
}

CALL(cudaGetDevice, (int *device), *device = 0)
CALL(cudaDeviceSynchronize, (void), finish())
CALL(cudaDeviceReset, (void), reset())
CALL(cudaMalloc, (void **place, size_t bytes), allocate_device(place, bytes))
CALL(cudaFree, (void *start), start ? drop(start, DEVICE) : 0)
CALL(cudaMemset, (void *start, int value, size_t bytes), (memset(reach(start, bytes), value, bytes), 0))
CALL(cudaMemcpy, (void *to, const void *from, size_t bytes, int kind), copy(to, from, bytes, kind, NULL))
CALL(cudaMemcpy_ptds, (void *to, const void *from, size_t bytes, int kind), copy(to, from, bytes, kind, NULL))
CALL(cudaMemcpyAsync, (void *to, const void *from, size_t bytes, int kind, void *stream),
     copy(to, from, bytes, kind, stream))
CALL(cudaMemcpyAsync_ptsz, (void *to, const void *from, size_t bytes, int kind, void *stream),
     copy(to, from, bytes, kind, stream))

CALL(cudaHostAlloc, (void **place, size_t bytes, unsigned flags), unsafe_call() ?: allocate(place, bytes, flags))
CALL(cudaMallocHost, (void **place, size_t bytes), unsafe_call() ?: allocate(place, bytes, 0))
CALL(cudaFreeHost, (void *start), unsafe_call() ?: start ? drop(start, ALLOCATED) : 0)
CALL(cudaHostRegister, (void *start, size_t bytes, unsigned flags), unsafe_call() ?: enroll(start, bytes, flags))
CALL(cudaHostUnregister, (void *start),
     unsafe_call() ?: start && !overlapping(start, 1) ? 713 : drop(start, REGISTERED))
CALL(cudaHostGetFlags, (unsigned *flags, void *address),
     pinned(address) ? (*flags = pinned(address)->flags | MAPPED, 0) : INVALID)
CALL(cudaHostGetDevicePointer, (void **place, void *address, unsigned flags),
     pinned(address) ? (*place = address, 0) : INVALID)
CALL(cudaPointerGetAttributes, (struct attributes *found, const void *address), locate(found, address))

CALL(cudaStreamCreateWithFlags, (void **stream, unsigned flags), handle(stream))
CALL(cudaStreamCreateWithPriority, (void **stream), handle(stream))
CALL(cudaStreamDestroy, (void *stream), use(stream))
CALL(cudaStreamSynchronize, (void *stream), finish())
CALL(cudaStreamWaitEvent, (void), 0)
CALL(cudaEventCreateWithFlags, (void **event), handle(event))
CALL(cudaEventDestroy, (void *event), use(event))
CALL(cudaEventRecord, (void *event, void *stream), use(event) ?: spoil_if(is_captured(stream)))
CALL(cudaEventSynchronize, (void *event), use(event) ?: unsafe_call() ?: finish())
CALL(cudaLaunchHostFunc, (void *stream, void (*function)(void *), void *argument), launch(function, argument))
CALL(cudaStreamBeginCapture, (void *stream, int mode),
     (gpu.capturing = stream, gpu.is_global = !mode, gpu.is_spoiled = 0))
CALL(cudaStreamEndCapture, (void *stream, void **graph),
     (gpu.capturing = NULL, gpu.is_spoiled ? SPOILED : handle(graph)))
CALL(cudaGraphInstantiateWithFlags, (void **runnable, void *graph, unsigned long long flags), handle(runnable))
CALL(cudaGraphLaunch, (void *runnable, void *stream), move(gpu.captured.to, gpu.captured.from, gpu.captured.bytes))

UNSUPPORTED(cudaMallocAsync) UNSUPPORTED(cudaFreeAsync) UNSUPPORTED(cudaMemsetAsync)
UNSUPPORTED(cudaMemcpy2DAsync) UNSUPPORTED(cudaEventElapsedTime)

#endif
