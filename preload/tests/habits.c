// What correct programs do around their copies, and the library must not disturb: `habits NAME`.
// With COUNTER, it is a library that makes one copy and counts its calls since it was loaded.

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

int cudaMalloc(void **place, size_t bytes);
int cudaMemcpy(void *to, const void *from, size_t bytes, int kind);

static void upload(void *unused) {
    (void)unused;
    const size_t bytes = 16 << 20;
    void *host = calloc(bytes, 1), *device;
    if (cudaMalloc(&device, bytes) || cudaMemcpy(device, host, bytes, 1)) abort();
    free(host);
}

#ifdef COUNTER
int count(void) {
    static int calls;
    upload(NULL);
    return ++calls;
}
#else
static void *copy_while_cancelled(void *unused) {
    pthread_cancel(pthread_self());
    upload(unused);
    pthread_testcancel();
    return NULL;
}

static void *copy_now_and_at_the_end(void *unused) {
    pthread_key_t key;
    upload(unused);
    if (pthread_key_create(&key, upload) || pthread_setspecific(key, "")) abort();
    return NULL;
}

static int is_cancelled(void *(*work)(void *)) {
    pthread_t thread;
    void *result;
    if (pthread_create(&thread, NULL, work, NULL) || pthread_join(thread, &result)) abort();
    return result == PTHREAD_CANCELED;
}

static void ignore(int number) { (void)number; }

int main(int count, char **arguments) {
    const char *habit = count > 1 ? arguments[1] : "";
    if (!strcmp(habit, "signal")) {
        sigset_t set;
        int number;
        upload(NULL);
        sigemptyset(&set), sigaddset(&set, SIGTERM), pthread_sigmask(SIG_BLOCK, &set, NULL);
        kill(getpid(), SIGTERM), usleep(50000), sigwait(&set, &number);
        printf("waited for signal %d\n", number);
    } else if (!strcmp(habit, "cancel")) {
        printf("cancelled: %d\n", is_cancelled(copy_while_cancelled));
    } else if (!strcmp(habit, "key")) {
        printf("cancelled: %d\n", is_cancelled(copy_now_and_at_the_end));
    } else if (!strcmp(habit, "reload")) {
        for (int turn = 0; turn < 2; turn++) {
            void *library = dlopen("counter.so", RTLD_NOW);
            printf("calls: %d\n", ((int (*)(void))dlsym(library, "count"))());
            dlclose(library);
        }
    } else if (!strcmp(habit, "errno")) {
        printf("at the start: %d\n", errno);
        // The timer interrupts whatever the first call waits for.
        signal(SIGALRM, ignore), setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
        errno = EDOM;
        upload(NULL);
        printf("after a copy: %d\n", errno);
    } else {
        return 2;
    }
    puts("the end");
}
#endif
