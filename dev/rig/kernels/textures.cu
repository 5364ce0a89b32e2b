// Kernels that read texture objects. dev/scripts/build-ptx.sh turns this file into textures.ptx.

enum Read { FLOAT, UNSIGNED, SIGNED };

template <typename T>
static __device__ void read(cudaTextureObject_t texture, bool linear, float x, float y, double *out) {
    const T value = linear ? tex1Dfetch<T>(texture, (int)x) : tex2D<T>(texture, x, y);
    out[0] = value.x;
    out[1] = value.y;
    out[2] = value.z;
    out[3] = value.w;
}

// Writes four channels for each (x, y) in `points`. A double holds any of them exactly.
extern "C" __global__ void sample(cudaTextureObject_t texture, unsigned as, unsigned linear,
                                  const float *points, double *out, unsigned len) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    const float x = points[2 * i], y = points[2 * i + 1];
    switch (as) {
    case FLOAT: read<float4>(texture, linear, x, y, out + 4 * i); break;
    case UNSIGNED: read<uint4>(texture, linear, x, y, out + 4 * i); break;
    case SIGNED: read<int4>(texture, linear, x, y, out + 4 * i); break;
    }
}

struct Warp {
    float origin[2], right[2], down[2];
};

static __device__ unsigned char to_byte(float value) { return __float2uint_rn(value * 255.0f); }

// Output pixel (x, y) is the sample at origin + x * right + y * down, of a texture read as floats.
extern "C" __global__ void resample(cudaTextureObject_t texture, Warp warp, uchar4 *out,
                                    unsigned width, unsigned height) {
    const unsigned x = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    const float4 v = tex2D<float4>(texture, warp.origin[0] + x * warp.right[0] + y * warp.down[0],
                                   warp.origin[1] + x * warp.right[1] + y * warp.down[1]);
    out[1ull * y * width + x] = make_uchar4(to_byte(v.x), to_byte(v.y), to_byte(v.z), to_byte(v.w));
}
