/* Asks libcudart a table of questions, and prints a line for each. The lines must be the same with
 * and without the preloaded library, so they hold no address and no time, and nothing is asked
 * whose answer is undefined or a race. A fact that CUDA promises prints as WRONG if it is false. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NEED(is_true) ((is_true) ? (void)0 : give_up(#is_true, __LINE__))

/* A copy, and an allocation, that the library takes over. */
#define COPY (4 * MIB)
#define LARGE (8 * MIB)
#define ROOM (40 * MIB)
#define GUARD 4096
#define BLANK 0xa5

static _Thread_local FILE *out;
static _Thread_local char topic[128];
static _Thread_local unsigned seed;

static void give_up(const char *what, int line) {
    printf("WRONG: line %d needs %s; last error %d\n", line, what, cudaGetLastError());
    _exit(1);
}

__attribute__((format(printf, 1, 2))) static void about(const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    vsnprintf(topic, sizeof topic, format, rest);
    va_end(rest);
}

/* Reads the last error, and so clears it. */
__attribute__((format(printf, 3, 4))) static int tell(const char *question, int status,
                                                      const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    fprintf(out, "%s: %s: status %d, last error %d", topic, question, status, cudaGetLastError());
    vfprintf(out, format, rest);
    fputc('\n', out);
    va_end(rest);
    return status;
}

static int ask(const char *question, int status) { return tell(question, status, "%s", ""); }
static const char *promised(int is_true) { return is_true ? "right" : "WRONG"; }

static char *map(size_t bytes) {
    char *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    NEED(pages != MAP_FAILED);
    return pages;
}

static char *on_device(size_t bytes) {
    void *address;
    NEED(cudaMalloc(&address, bytes) == 0);
    return address;
}

static uint64_t checksum(const char *bytes, size_t count) {
    uint64_t sum = count, word;
    for (; count >= 8; bytes += 8, count -= 8) {
        memcpy(&word, bytes, 8);
        sum = (sum ^ sum >> 29 ^ word) * 0x100000001b3;
    }
    while (count--) sum = (sum ^ (unsigned char)*bytes++) * 0x100000001b3;
    return sum;
}

/* Other bytes each time, whose checksum it returns. */
static uint64_t fill(char *bytes, size_t count) {
    uint64_t word = ++seed * 0xd1342543de82ef95;
    size_t at = 0;
    for (; at + 8 <= count; at += 8, word += 0x9e3779b97f4a7c15) memcpy(bytes + at, &word, 8);
    memcpy(bytes + at, &word, count - at);
    return checksum(bytes, count);
}

static int is_blank(const char *bytes, size_t count) {
    return !count || ((unsigned char)*bytes == BLANK && !memcmp(bytes, bytes + 1, count - 1));
}

/* The mirror is registered, so the device is read and written by copies that are passed on. */
struct rig {
    char *device, *host, *mirror;
};
static struct rig rig;
static void *blocking, *nonblocking;

static struct rig make_rig(size_t bytes) {
    struct rig made = {on_device(bytes), map(bytes), map(bytes)};
    memset(made.mirror, 0, bytes);
    NEED(cudaHostRegister(made.mirror, bytes, 0) == 0);
    return made;
}

static void blank(char *device, size_t bytes) {
    NEED(cudaMemset(device, BLANK, bytes) == 0 && cudaStreamSynchronize(LEGACY) == 0);
}

static char *look(struct rig rig, const char *device, size_t bytes) {
    NEED(cudaMemcpy(rig.mirror, device, bytes, DOWN) == 0);
    return rig.mirror;
}

enum { SYNC, SYNC_PTDS, ASYNC, ASYNC_PTSZ, FORMS };
static const char *const FORM_NAMES[] = {"cudaMemcpy", "cudaMemcpy_ptds", "cudaMemcpyAsync",
                                         "cudaMemcpyAsync_ptsz"};

/* Returns once the copy has ended. */
static int copy(int form, void *to, const void *from, size_t bytes, int kind, void *stream) {
    int status = form == SYNC        ? cudaMemcpy(to, from, bytes, kind)
                 : form == SYNC_PTDS ? cudaMemcpy_ptds(to, from, bytes, kind)
                 : form == ASYNC     ? cudaMemcpyAsync(to, from, bytes, kind, stream)
                                     : cudaMemcpyAsync_ptsz(to, from, bytes, kind, stream);
    void *null_stream = form == SYNC || form == ASYNC ? LEGACY : PER_THREAD;
    NEED(cudaStreamSynchronize(form >= ASYNC && stream ? stream : null_stream) == 0);
    return status;
}

static void judge(const char *question, int status, const char *region, size_t offset, size_t bytes,
                  uint64_t wanted) {
    uint64_t sum = checksum(region + offset, bytes);
    int is_guarded = is_blank(region, offset) && is_blank(region + offset + bytes, GUARD);
    tell(question, status, ", checksum %016llx %s, guards %s", (unsigned long long)sum,
         promised(sum == wanted && status == 0), promised(is_guarded));
}

/* At odd offsets, which differ on the two sides. */
static void round_trip(struct rig rig, int form, size_t bytes, int infers, void *stream) {
    size_t here = GUARD + 3, there = GUARD + 61;
    uint64_t wanted = fill(rig.host + here, bytes);
    blank(rig.device, there + bytes + GUARD);
    int status = copy(form, rig.device + there, rig.host + here, bytes, infers ? EITHER : UP, stream);
    judge("up", status, look(rig, rig.device, there + bytes + GUARD), there, bytes, wanted);
    memset(rig.host, BLANK, here + bytes + GUARD);
    status = copy(form, rig.host + here, rig.device + there, bytes, infers ? EITHER : DOWN, stream);
    judge("down", status, rig.host, here, bytes, wanted);
}

static void sizes_and_streams(void) {
    const size_t sizes[] = {1, MIB - 1, MIB, MIB + 1, 5 * MIB + 4099, 37 * MIB + 12345};
    const char *names[] = {"legacy", "per-thread", "blocking", "non-blocking"};
    void *streams[] = {LEGACY, PER_THREAD, blocking, nonblocking};
    for (int form = 0; form < FORMS; form++) {
        for (size_t size = 0; size < COUNT(sizes); size++)
            for (int infers = 0; infers < 2; infers++) {
                about("%s, %zu bytes%s", FORM_NAMES[form], sizes[size], infers ? ", default" : "");
                round_trip(rig, form, sizes[size], infers, NULL);
            }
        for (size_t stream = 0; form >= ASYNC && stream < COUNT(streams); stream++) {
            about("%s, %s stream", FORM_NAMES[form], names[stream]);
            round_trip(rig, form, 3 * MIB + 77, 0, streams[stream]);
        }
    }

    about("untouched pages");
    size_t bytes = 21 * MIB + 5;
    char *fresh = map(bytes);
    uint64_t wanted = fill(rig.host, bytes);
    ask("up", cudaMemcpy(rig.device, rig.host, bytes - 1, UP));
    ask("the last byte", cudaMemcpy(rig.device + bytes - 1, rig.host + bytes - 1, 1, UP));
    /* The synchronous form has finished with its source when it returns. */
    memset(rig.host, 0, bytes);
    int status = cudaMemcpy(fresh, rig.device, bytes, DOWN);
    tell("down", status, ", bytes %s", promised(checksum(fresh, bytes) == wanted));

    about("one side alone");
    status = cudaMemcpy(rig.host, fresh, COPY, EITHER);
    tell("host to host", status, ", bytes %s", promised(!memcmp(rig.host, fresh, COPY)));
    for (int kind = ON_DEVICE; kind <= EITHER; kind++) {
        blank(rig.device + COPY, COPY);
        status = copy(SYNC, rig.device + COPY, rig.device, COPY, kind, NULL);
        int is_same = !memcmp(look(rig, rig.device + COPY, COPY), fresh, COPY);
        tell("device to device", status, ", kind %d, bytes %s", kind, promised(is_same));
    }
    munmap(fresh, bytes);
}

static atomic_int has_run;

static void write_late(void *bytes) {
    usleep(100000);
    memset(bytes, BLANK, COPY);
    has_run = 1;
}

static void earlier_work(void) {
    for (int form = SYNC; form <= SYNC_PTDS; form++) {
        about("%s after a host function", FORM_NAMES[form]);
        fill(rig.host, COPY);
        NEED(cudaLaunchHostFunc(form == SYNC ? LEGACY : PER_THREAD, write_late, rig.host) == 0);
        int status = copy(form, rig.device, rig.host, COPY, UP, NULL);
        tell("up", status, ", saw its bytes %d", is_blank(look(rig, rig.device, COPY), COPY));
    }

    about("a free behind running work");
    void *pinned;
    NEED(cudaMallocHost(&pinned, LARGE) == 0);
    uint64_t wanted = fill(pinned, LARGE);
    has_run = 0;
    NEED(cudaLaunchHostFunc(nonblocking, write_late, rig.host) == 0);
    NEED(cudaMemcpyAsync(rig.device, pinned, LARGE, UP, nonblocking) == 0);
    int status = cudaFreeHost(pinned);
    tell("free", status, ", waited %d", has_run);
    status = cudaStreamSynchronize(nonblocking);
    int is_same = checksum(look(rig, rig.device, LARGE), LARGE) == wanted;
    tell("its copy", status, ", bytes %s", promised(is_same));
}

/* `pair` is two allocations of COPY bytes, the lower first. They are adjacent as a rule. */
static void refusals(char *pair[2]) {
    for (int form = 0; form < FORMS; form++) {
        about("%s, refused", FORM_NAMES[form]);
        blank(pair[0], COPY);
        blank(pair[1], COPY);
        fill(rig.host, 2 * COPY);
        ask("up from null", copy(form, pair[0], NULL, COPY, UP, NULL));
        ask("up to null", copy(form, NULL, rig.host, COPY, UP, NULL));
        ask("no such kind", copy(form, pair[0], rig.host, COPY, 99, NULL));
        ask("no bytes", copy(form, pair[0], rig.host, 0, UP, NULL));
        ask("no bytes, and nulls", copy(form, NULL, NULL, 0, UP, NULL));
        ask("up past the end", copy(form, pair[1] + MIB, rig.host, COPY, UP, NULL));
        ask("up into the next", copy(form, pair[0] + MIB, rig.host, COPY, UP, NULL));
        ask("up one byte too far", copy(form, pair[0], rig.host, COPY + 1, UP, NULL));
        for (int one = 0; one < 2; one++)
            tell("the device", 0, ", untouched %s", promised(is_blank(look(rig, pair[one], COPY), COPY)));

        uint64_t before = fill(rig.host, 2 * COPY);
        ask("down from null", copy(form, rig.host, NULL, COPY, DOWN, NULL));
        ask("down to null", copy(form, NULL, pair[0], COPY, DOWN, NULL));
        ask("down past the end", copy(form, rig.host, pair[1] + MIB, COPY, DOWN, NULL));
        ask("down from the next", copy(form, rig.host, pair[0] + MIB, COPY, DOWN, NULL));
        tell("the host", 0, ", untouched %s", promised(checksum(rig.host, 2 * COPY) == before));

        about("%s, a whole allocation", FORM_NAMES[form]);
        int status = copy(form, pair[0], rig.host, COPY, UP, NULL);
        tell("up", status, ", bytes %s", promised(!memcmp(look(rig, pair[0], COPY), rig.host, COPY)));
    }
}

static void pinned_sides(void) {
    struct rig other = rig;
    NEED(cudaMallocHost((void **)&other.host, LARGE) == 0);
    for (int form = 0; form < FORMS; form++) {
        about("%s, allocated memory", FORM_NAMES[form]);
        round_trip(other, form, COPY, form & 1, NULL);
    }
    NEED(cudaFreeHost(other.host) == 0);

    about("registered memory");
    ask("register", cudaHostRegister(rig.host, LARGE, 0));
    round_trip(rig, SYNC, COPY, 0, NULL);
    round_trip(rig, ASYNC, COPY, 1, nonblocking);
    ask("register again", cudaHostRegister(rig.host, LARGE, 0));
    ask("cudaFreeHost", cudaFreeHost(rig.host));
    ask("unregister", cudaHostUnregister(rig.host));
    ask("unregister again", cudaHostUnregister(rig.host));

    about("the second half registered");
    ask("register", cudaHostRegister(rig.host + COPY, LARGE, 0));
    round_trip(rig, SYNC, 2 * COPY, 0, NULL);
    round_trip(rig, ASYNC, 2 * COPY, 0, nonblocking);
    ask("unregister", cudaHostUnregister(rig.host + COPY));

    about("the first half registered");
    ask("register", cudaHostRegister(rig.host, COPY, 0));
    blank(rig.device, 2 * COPY);
    uint64_t before = fill(rig.host, 2 * COPY);
    int status = copy(SYNC, rig.device, rig.host, 2 * COPY, UP, NULL);
    tell("up", status, ", untouched %d", is_blank(look(rig, rig.device, 2 * COPY), 2 * COPY));
    status = copy(SYNC, rig.host, rig.device, 2 * COPY, DOWN, NULL);
    tell("down", status, ", untouched %d", checksum(rig.host, 2 * COPY) == before);
    ask("unregister", cudaHostUnregister(rig.host));
}

static void describe(const char *where, char *address) {
    struct attributes found = {0};
    unsigned flags = 0;
    void *mapped = NULL;
    int status = cudaHostGetFlags(&flags, address);
    tell("flags", status, ", %s, %u", where, status ? 0 : flags);
    status = cudaPointerGetAttributes(&found, address);
    tell("attributes", status, ", %s, type %d, device %d, same on the device %d, on the host %d", where,
         found.type, found.device, found.device_pointer == address, found.host_pointer == address);
    status = cudaHostGetDevicePointer(&mapped, address, 0);
    tell("device pointer", status, ", %s, the same %d", where, !status && mapped == address);
}

static void use_and_misuse(char *pinned, size_t bytes) {
    describe("at the start", pinned);
    describe("at the last byte", pinned + bytes - 1);
    uint64_t wanted = fill(rig.host, bytes);
    memcpy(pinned, rig.host, bytes);
    ask("register", cudaHostRegister(pinned, bytes, 0));
    ask("register inside", cudaHostRegister(pinned + 4096, 4096, 0));
    ask("register no bytes", cudaHostRegister(pinned, 0, 0));
    ask("unregister", cudaHostUnregister(pinned));
    ask("unregister inside", cudaHostUnregister(pinned + 4096));
    ask("free inside", cudaFreeHost(pinned + 4096));
    int status = copy(ASYNC, rig.device, pinned, bytes, UP, nonblocking);
    int is_same = checksum(look(rig, rig.device, bytes), bytes) == wanted;
    tell("up", status, ", bytes %s", promised(is_same));
    ask("free", cudaFreeHost(pinned));
    ask("free again", cudaFreeHost(pinned));
    describe("freed", pinned);
}

static void allocations(void) {
    const size_t sizes[] = {65536, LARGE, LARGE + MIB + 13};
    const unsigned flags[] = {0, PORTABLE, MAPPED, PORTABLE | MAPPED, WRITE_COMBINED};
    void *pinned;
    for (size_t size = 0; size < COUNT(sizes); size++) {
        size_t bytes = sizes[size];
        for (size_t flag = 0; flag < COUNT(flags); flag++) {
            about("cudaHostAlloc, %zu bytes, flags %u", bytes, flags[flag]);
            NEED(ask("allocate", cudaHostAlloc(&pinned, bytes, flags[flag])) == 0);
            use_and_misuse(pinned, bytes);
        }
        about("cudaMallocHost, %zu bytes", bytes);
        NEED(ask("allocate", cudaMallocHost(&pinned, bytes)) == 0);
        use_and_misuse(pinned, bytes);
        NEED(cudaMallocHost(&pinned, bytes) == 0);
        ask("cudaFree inside", cudaFree((char *)pinned + 4096));
        ask("cudaFree", cudaFree(pinned));
        ask("free after cudaFree", cudaFreeHost(pinned));
    }

    about("allocations, refused");
    ask("a null place", cudaHostAlloc(NULL, LARGE, 0));
    ask("no such flag", cudaHostAlloc(&pinned, LARGE, 0x80));
    ask("a pebibyte", cudaHostAlloc(&pinned, (size_t)1 << 50, 0));
    ask("every byte", cudaMallocHost(&pinned, SIZE_MAX));
    int status = cudaMallocHost(&pinned, 0);
    tell("no bytes", status, ", null %d", !pinned);
    ask("free null", cudaFreeHost(NULL));
    ask("free ordinary memory", cudaFreeHost(rig.host));
    ask("free device memory", cudaFreeHost(rig.device));
    ask("register null", cudaHostRegister(NULL, LARGE, 0));
    ask("unregister null", cudaHostUnregister(NULL));
    describe("ordinary memory", rig.host);
}

static void pending_error(void) {
    about("an error that nobody has read");
    void *early, *late;
    NEED(cudaMallocHost(&early, LARGE) == 0);
    uint64_t wanted = fill(rig.host, COPY);
    int first = cudaMalloc(&late, (size_t)1 << 50), status = 0;
    status |= cudaMemcpy(rig.device, rig.host, COPY, UP);
    status |= cudaMemcpy(rig.host + COPY, rig.device, COPY, DOWN);
    status |= cudaMallocHost(&late, LARGE);
    status |= cudaFreeHost(late);
    status |= cudaFreeHost(early);
    int is_kept = first != 0 && cudaPeekAtLastError() == first;
    tell("copies, an allocation and frees", status, ", kept %s, bytes %s", promised(is_kept),
         promised(checksum(rig.host + COPY, COPY) == wanted));
}

static void captures(void) {
    about("a capture");
    void *graph = NULL, *runnable, *other, *pinned;
    NEED(cudaStreamCreateWithFlags(&other, 1) == 0);
    blank(rig.device, 2 * COPY);
    fill(rig.host, 2 * COPY);
    NEED(cudaStreamBeginCapture(nonblocking, 0) == 0);
    ask("up", cudaMemcpyAsync(rig.device, rig.host, COPY, UP, nonblocking));
    ask("up on another stream", cudaMemcpyAsync(rig.device + COPY, rig.host + COPY, COPY, UP, other));
    int ended = ask("end", cudaStreamEndCapture(nonblocking, &graph));
    int status = cudaDeviceSynchronize();
    look(rig, rig.device, 2 * COPY);
    tell("before a launch", status, ", untouched %s, the other arrived %d",
         promised(is_blank(rig.mirror, COPY)), !memcmp(rig.mirror + COPY, rig.host + COPY, COPY));
    if (!ended && !ask("instantiate", cudaGraphInstantiateWithFlags(&runnable, graph, 0))) {
        ask("launch", cudaGraphLaunch(runnable, nonblocking));
        status = cudaStreamSynchronize(nonblocking);
        tell("after it", status, ", arrived %d", !memcmp(look(rig, rig.device, COPY), rig.host, COPY));
    }

    for (int mode = 0; mode <= 2; mode += 2) {
        about("a %s capture", mode ? "relaxed" : "global");
        NEED(cudaStreamBeginCapture(nonblocking, mode) == 0);
        status = ask("allocate", cudaMallocHost(&pinned, LARGE));
        ask("end", cudaStreamEndCapture(nonblocking, &graph));
        if (!status) ask("free", cudaFreeHost(pinned));
    }
    about("after the captures");
    round_trip(rig, ASYNC, COPY, 0, nonblocking);
}

static void own_context(void) {
    about("a context of the program's own");
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *current, *pinned;
    NEED(driver);
    int (*create)(void **, unsigned, int) = dlsym(driver, "cuCtxCreate_v2");
    int (*get)(void **) = dlsym(driver, "cuCtxGetCurrent");
    int (*pop)(void **) = dlsym(driver, "cuCtxPopCurrent_v2");
    int (*destroy)(void *) = dlsym(driver, "cuCtxDestroy_v2");
    NEED(create && get && pop && destroy && create(&context, 0, 0) == 0);
    struct rig own = make_rig(LARGE);
    round_trip(own, SYNC, COPY, 0, NULL);
    round_trip(own, ASYNC, COPY, 1, NULL);
    if (!ask("allocate", cudaMallocHost(&pinned, LARGE))) ask("free", cudaFreeHost(pinned));
    int status = get(&current);
    tell("afterwards", status, ", still current %s", promised(current == context));
    NEED(cudaHostUnregister(own.mirror) == 0 && cudaFree(own.device) == 0);
    NEED(pop(&current) == 0 && destroy(context) == 0);
    about("back in the primary context");
    round_trip(rig, SYNC, COPY, 0, NULL);
}

struct worker {
    pthread_t thread;
    int number;
    struct rig rig;
    char *text;
    size_t length;
};

static void *work(void *argument) {
    struct worker *me = argument;
    void *pinned = NULL, *stream;
    NEED(out = open_memstream(&me->text, &me->length));
    seed = 1000 * (me->number + 1);
    about("thread %d", me->number);
    if (me->number & 1)
        ask("an allocation as its first call", cudaMallocHost(&pinned, LARGE));
    else
        ask("a copy as its first call", cudaMemcpy(me->rig.device, me->rig.host, COPY, UP));
    NEED(cudaStreamCreateWithFlags(&stream, 1) == 0);
    for (int turn = 0; turn < 2 * FORMS; turn++)
        round_trip(me->rig, turn % FORMS, COPY + turn, turn & 1, turn < FORMS ? NULL : stream);
    ask("free", cudaFreeHost(pinned));
    fclose(out);
    return NULL;
}

static void threads(void) {
    struct worker workers[4];
    for (size_t one = 0; one < COUNT(workers); one++)
        workers[one] = (struct worker){.number = one, .rig = make_rig(COPY + MIB)};
    for (size_t one = 0; one < COUNT(workers); one++)
        NEED(pthread_create(&workers[one].thread, NULL, work, &workers[one]) == 0);
    for (size_t one = 0; one < COUNT(workers); one++) {
        NEED(pthread_join(workers[one].thread, NULL) == 0);
        fputs(workers[one].text, out);
    }
}

static void wait_for(pid_t child) {
    int status;
    NEED(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void forked(void) {
    char *pinned, *late;
    NEED(cudaMallocHost((void **)&pinned, LARGE) == 0);
    uint64_t wanted = fill(pinned, LARGE);
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        about("a forked child");
        tell("its parent's allocation", 0, ", bytes %s", promised(checksum(pinned, LARGE) == wanted));
        memset(pinned, BLANK, LARGE);
        ask("up", cudaMemcpy(rig.device, rig.host, COPY, UP));
        ask("down", cudaMemcpyAsync(rig.host, rig.device, COPY, DOWN, NULL));
        ask("allocate", cudaMallocHost((void **)&late, LARGE));
        ask("unregister", cudaHostUnregister(pinned));
        ask("free", cudaFreeHost(pinned));
        _exit(0);
    }
    wait_for(child);
    about("after a fork");
    tell("the child's write", 0, ", seen %d", is_blank(pinned, LARGE));
    int status = copy(SYNC, rig.device, pinned, LARGE, UP, NULL);
    tell("up", status, ", seen %d", is_blank(look(rig, rig.device, LARGE), LARGE));
    ask("free", cudaFreeHost(pinned));
    round_trip(rig, SYNC, COPY, 0, NULL);
}

/* One for each exit handler. libcudart may have shut down by then, so nothing is promised. */
static void *kept[3];

static void in_exit_handler(int which, const char *when) {
    about("an exit handler from %s", when);
    void *pinned;
    uint64_t wanted = fill(rig.host, COPY);
    ask("up", cudaMemcpy(rig.device, rig.host, COPY, UP));
    int status = cudaMemcpy(rig.host + COPY, rig.device, COPY, DOWN);
    tell("down", status, ", arrived %d", checksum(rig.host + COPY, COPY) == wanted);
    ask("up on its own stream", cudaMemcpy_ptds(rig.device, rig.host, COPY, UP));
    ask("free", cudaFreeHost(kept[which]));
    if (!ask("allocate", cudaMallocHost(&pinned, LARGE))) ask("free that", cudaFreeHost(pinned));
}

static void exit_last(void) {
    in_exit_handler(0, "before CUDA started");
    puts("the end");
}
static void exit_second(void) { in_exit_handler(1, "before the first copy"); }
static void exit_first(void) { in_exit_handler(2, "after the copies"); }

static void resets(void) {
    for (int life = 0; life < 2; life++) {
        about(life ? "after a reset" : "before a reset");
        char *pinned, *left;
        NEED(ask("allocate", cudaMallocHost((void **)&pinned, LARGE)) == 0);
        NEED(cudaMallocHost((void **)&left, LARGE) == 0);
        rig = make_rig(ROOM);
        for (int form = 0; form < FORMS; form++) round_trip(rig, form, COPY, 0, NULL);
        use_and_misuse(pinned, LARGE);
        ask("reset", cudaDeviceReset());
        /* A real driver may keep the addresses. */
        if (getenv("ON_STAND_IN"))
            tell("an allocation that was left", 0, ", gone %s", promised(msync(left, LARGE, MS_ASYNC) != 0));
    }
}

int main(void) {
    out = stdout;
    setvbuf(out, NULL, _IOLBF, 0);
    /* The library passes everything on after a reset, so that gets a process of its own. */
    pid_t child = fork();
    alarm(120);
    if (child == 0) {
        resets();
        return 0;
    }
    wait_for(child);

    atexit(exit_last);
    char *one = on_device(COPY), *two = on_device(COPY);
    int is_in_order = (uintptr_t)one < (uintptr_t)two;
    char *pair[] = {is_in_order ? one : two, is_in_order ? two : one};
    rig = make_rig(ROOM);
    NEED(cudaStreamCreateWithFlags(&blocking, 0) == 0 && cudaStreamCreateWithFlags(&nonblocking, 1) == 0);
    atexit(exit_second);

    sizes_and_streams();
    earlier_work();
    refusals(pair);
    pinned_sides();
    allocations();
    pending_error();
    captures();
    own_context();
    threads();
    forked();

    for (size_t which = 0; which < COUNT(kept); which++) NEED(cudaMallocHost(&kept[which], LARGE) == 0);
    atexit(exit_first);
    return 0;
}
