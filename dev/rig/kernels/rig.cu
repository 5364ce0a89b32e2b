// Kernels for tests and benchmarks. dev/scripts/build-ptx.sh turns this file into rig.ptx.

static __device__ unsigned long long now_ns() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Runs until the host sets flags[0]. If the limit comes first, it sets flags[1] and ends.
extern "C" __global__ void hold(volatile unsigned *flags, unsigned long long limit_ns) {
    const unsigned long long start = now_ns();
    while (flags[0] == 0) {
        if (now_ns() - start > limit_ns) {
            flags[1] = 1;
            __threadfence_system();
            return;
        }
        __nanosleep(2000);
    }
}

extern "C" __global__ void busy(unsigned long long ns) {
    const unsigned long long start = now_ns();
    while (now_ns() - start < ns) {
    }
}

// Rounds twice, with no fused multiply-add, so that `a * x + b` on the CPU gives the same bits.
extern "C" __global__ void axpb(double a, const double *x, double b, double *y,
                                unsigned long long len) {
    const unsigned long long step = 1ull * gridDim.x * blockDim.x;
    for (unsigned long long i = 1ull * blockIdx.x * blockDim.x + threadIdx.x; i < len; i += step) {
        y[i] = __dadd_rn(__dmul_rn(a, x[i]), b);
    }
}

extern "C" __global__ void poke(volatile unsigned *address) { *address = 1; }
