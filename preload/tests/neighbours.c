/* What else a process may hold. build.sh builds each part by itself. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

#if defined TAP

static int (*next)(void *, const void *, size_t, int);

__attribute__((constructor)) static void start(void) { next = dlsym(RTLD_NEXT, "cudaMemcpy"); }

/* Another preloaded library, which tells of each copy that reaches it. */
int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
    fprintf(stderr, "tap: %zu bytes of kind %d\n", bytes, kind);
    return next(to, from, bytes, kind);
}

#elif defined CALLER

/* A library that is linked to one libcudart, in whose last error its failures must show. */
void call(void) {
    size_t bytes = 8 * MIB;
    char *host = malloc(bytes);
    void *device, *pinned;
    int version, status = cudaRuntimeGetVersion(&version);
    memset(host, version / 1000, bytes);
    status |= cudaMalloc(&device, bytes);
    status |= cudaMallocHost(&pinned, bytes);
    status |= cudaMemcpy(device, host, bytes, UP);
    memset(host, 0, bytes);
    status |= cudaMemcpy(host, device, bytes, DOWN);
    printf("%d: status %d, last error %d, byte %d", version, status, cudaGetLastError(), host[bytes - 1]);
    status = cudaMemcpy(device, host, bytes, 99);
    printf("; refused %d, last error %d", status, cudaGetLastError());
    status = cudaHostUnregister(pinned);
    printf("; refused %d, last error %d", status, cudaGetLastError());
    printf("; freed %d\n", cudaFreeHost(pinned));
    free(host);
}

#else

static int find_line(const char *path, const char *text, char line[static 4096]) {
    FILE *file = fopen(path, "r");
    int is_found = 0;
    while (!is_found && fgets(line, 4096, file)) is_found = !!strstr(line, text);
    fclose(file);
    return is_found;
}

/* A program without CUDA. It loads the callers that its arguments name, calls each twice in turn,
 * and says what the process holds. Without callers, it counts its threads too. A plus before a name
 * makes that caller and its libcudart global, and then all are loaded before any is called. */
int main(int count, char **paths) {
    char line[4096];
    int has_global = 0;
    for (int one = 1; one < count; one++) has_global |= paths[one][0] == '+';
    for (int turn = -has_global; turn < 2; turn++)
        for (int one = 1; one < count; one++) {
            int is_global = paths[one][0] == '+';
            void *library = dlopen(paths[one] + is_global, RTLD_NOW | (is_global ? RTLD_GLOBAL : 0));
            if (!library) return puts(dlerror()), 1;
            if (turn >= 0) ((void (*)(void))dlsym(library, "call"))();
        }
    const char *names[] = {"libcuda.so.1", "libcudart.so.12", "libcudart.so.13"};
    for (int one = 0; one < 3; one++)
        if (find_line("/proc/self/maps", names[one], line)) printf("holds %s\n", names[one]);
    if (count == 1 && find_line("/proc/self/status", "Threads:", line)) fputs(line, stdout);
    puts("the end");
    return 0;
}

#endif
