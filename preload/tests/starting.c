/* A program whose first calls meet a loader that is at work: `starting HOW`. With DRIVER, it is a
 * libcuda.so.1 that the program loads. A hang ends with the alarm. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda.h"

#ifdef DRIVER

static atomic_int is_ready;

int cuCtxGetCurrent(void **context) {
    if (!is_ready) abort();
    return *context = NULL, 0;
}

static void *allocate(void *unused) {
    void *pinned;
    printf("allocated: %d\n", cudaMallocHost(&pinned, 8 * MIB));
    return unused;
}

/* Another thread makes its first call while the driver is listed, but cannot be called yet. */
__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, allocate, NULL) || pthread_join(thread, NULL)) abort();
    is_ready = 1;
}

#else

static int dawdle(struct dl_phdr_info *object, size_t size, void *unused) {
    return (void)object, (void)size, (void)unused, usleep(20000), 1;
}

/* Makes any thread but the program's own slow to leave the list of objects, as a busy machine can. */
int dl_iterate_phdr(int (*visit)(struct dl_phdr_info *, size_t, void *), void *argument) {
    static _Atomic(typeof(dl_iterate_phdr) *) real;
    if (!real) real = dlsym(RTLD_NEXT, "dl_iterate_phdr");
    if (gettid() != getpid()) real(dawdle, NULL);
    return real(visit, argument);
}

int main(int count, char **arguments) {
    alarm(20);
    dl_iterate_phdr(dawdle, NULL);
    if (count != 2 || !dlopen("slow-driver.so", RTLD_NOW)) return 2;
    if (!strcmp(arguments[1], "fork")) {
        int status;
        usleep(5000);
        if (!fork()) alarm(5), _exit(!dlopen("libm.so.6", RTLD_NOW));
        wait(&status);
        printf("the child loaded a library: %d\n", status);
    }
    puts("the end");
}

#endif
