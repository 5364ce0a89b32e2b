/* Programs that use CUDA and the dynamic loader together. build.sh builds each part by itself.
 * A hang ends with the alarm. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cuda.h"

#define NEED(is_true) ((is_true) ? (void)0 : (printf("WRONG: line %d needs %s\n", __LINE__, #is_true), exit(1)))
#define LARGE (32 * MIB)

#if defined PLUGIN

void *work(void *unused) {
    char *host = malloc(LARGE), *device, *pinned;
    memset(host, 7, LARGE);
    NEED(cudaMalloc((void **)&device, LARGE) == 0);
    NEED(cudaMemcpy(device, host, 1, UP) == 0);
    NEED(cudaMallocHost((void **)&pinned, LARGE) == 0);
    NEED(cudaMemcpy_ptds(device, host, LARGE, UP) == 0);
    memset(host, 0, LARGE);
    NEED(cudaMemcpy(host, device, LARGE, DOWN) == 0);
    printf("byte %d, last error %d\n", host[LARGE - 1], cudaGetLastError());
    NEED(cudaFreeHost(pinned) == 0 && cudaFree(device) == 0);
    free(host);
    return unused;
}

__attribute__((constructor)) static void start(void) {
    const char *how = getenv("HOW");
    pthread_t thread;
    if (!strcmp(how, "constructor")) work(NULL);
    if (strstr(how, "waited-for")) NEED(!pthread_create(&thread, NULL, work, NULL) && !pthread_join(thread, NULL));
}

#else

static void call(void *plugin) {
    NEED(plugin);
    ((void *(*)(void *))dlsym(plugin, "work"))(NULL);
}

#ifdef RELOADING

/* It has no libcudart of its own, so the plugin's can be unloaded. That one must then come back
 * somewhere else, where the functions that were found before are of no use. */
int main(void) {
    alarm(20);
    NEED(dlopen("libcuda.so.1", RTLD_NOW));
    for (int turn = 0; turn < 4; turn++) {
        setenv("HOW", turn < 2 ? "waited-for" : "plain", 1);
        void *plugin = dlopen("plugin.so", RTLD_NOW);
        Dl_info cudart;
        NEED(plugin && dladdr(dlsym(plugin, "cudaMalloc"), &cudart));
        if (turn >= 2) call(plugin);
        dlclose(plugin);
        mmap(cudart.dli_fbase, 16384, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    }
    puts("the end");
}

#else

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *one; (one = readdir(tasks));) count += one->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static void *work_behind_an_error(void *plugin) {
    void *(*work)(void *) = dlsym(plugin, "work");
    NEED(!dlopen("missing.so", RTLD_NOW));
    work(NULL);
    printf("dlerror: %s\n", dlerror() ?: "WRONG");
    return NULL;
}

/* `loading HOW` */
int main(int count, char **arguments) {
    NEED(count == 2 && !dlerror());
    const char *how = arguments[1];
    alarm(20);
    setenv("HOW", how, 1);
    /* NVIDIA's libcudart needs the loader for its own first call. */
    NEED(cudaFree(NULL) == 0);
    /* A large copy sets the library up. This one is then passed on, so it starts no worker. */
    char *device;
    NEED(cudaMalloc((void **)&device, 2 * LARGE) == 0);
    if (!strcmp(how, "waited-for-later")) NEED(cudaMemcpy(device, device + LARGE, LARGE, EITHER) == 0);
    int threads = count_threads();

    void *plugin = dlopen("plugin.so", RTLD_NOW);
    fprintf(stderr, "new threads: %d\n", count_threads() - threads);
    if (!strcmp(how, "dlerror")) {
        pthread_t thread;
        NEED(plugin);
        work_behind_an_error(plugin);
        NEED(!pthread_create(&thread, NULL, work_behind_an_error, plugin) && !pthread_join(thread, NULL));
    } else {
        /* Calls are passed on until the library's thread has had its turn at the loader. */
        while (strcmp(how, "waited-for-later") && count_threads() > threads) usleep(1000);
        call(plugin);
    }
    puts("the end");
}

#endif
#endif
