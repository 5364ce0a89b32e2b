// The C compiler's answer to each line of facts.h: two numbers for a type, one for the rest.

#include <stddef.h>
#include <stdint.h>

#include <cuda_runtime.h>

#define TYPE(name) sizeof(name), _Alignof(name),
#define STRUCT(name) TYPE(struct name)
#define FIELD(name, field) offsetof(struct name, field),
#define CONSTANT(name) (intptr_t)(name),
#define VARIANT(type, name) name,

const intptr_t *cuda_facts(size_t *count) {
    static const intptr_t facts[] = {
#include "facts.h"
    };
    *count = sizeof facts / sizeof *facts;
    return facts;
}

/* The driver's types that cuda-pinned declares by hand, in src/runtime/cudart. */
#include <cuda.h>

#define SAME(a, b) _Static_assert((long)(a) == (long)(b), #a)

SAME(sizeof(CUDA_RESOURCE_DESC), 144);
SAME(offsetof(CUDA_RESOURCE_DESC, res.pitch2D.devPtr), 8);
SAME(offsetof(CUDA_RESOURCE_DESC, res.pitch2D.width), 24);
SAME(offsetof(CUDA_RESOURCE_DESC, res.linear.sizeInBytes), 24);
SAME(offsetof(CUDA_RESOURCE_DESC, flags), 136);
SAME(sizeof(CUDA_TEXTURE_DESC), 104);
SAME(offsetof(CUDA_TEXTURE_DESC, flags), 16);
SAME(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11);
SAME(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12);
#if CUDA_VERSION >= 12080
SAME(sizeof(CUmemcpyAttributes), sizeof(struct cudaMemcpyAttributes));
SAME(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, cudaMemcpySrcAccessOrderStream);
SAME(CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL, cudaMemcpySrcAccessOrderDuringApiCall);
#endif
