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
